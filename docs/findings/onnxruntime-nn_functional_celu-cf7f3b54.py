# nn.functional.celu on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got -0.181269228, expected -0.181269247, allowed error 3e-15; only as precise as float32
# only when: float64
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.nn.functional.celu(x)


x = torch.tensor([-0.2], dtype=torch.float64)
inputs = (x,)


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return [fn(*tensors)]


def run(*tensors):
    return list(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))[0]


model = Model()
program = torch.export.export(model, tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs))
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
converted = torch.onnx.export(program, opset_version=20, verbose=False)
open_session = lambda proto: onnxruntime.InferenceSession(proto, options, ['CPUExecutionProvider'])
converted.initialize_inference_session(open_session)
execute = lambda tensors: converted(*tensors)
result = run(x)
got = result[0].item()
expected = -0.18126924692201815  # in float64; eager gives -0.181269247
assert abs(got - expected) <= 3.05e-15, f"got {got}, expected {expected}"
