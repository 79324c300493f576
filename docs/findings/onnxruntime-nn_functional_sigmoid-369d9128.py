# nn.functional.sigmoid on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 5.96046e-08, expected 1.12535e-07, allowed error 7.7e-13; it comes from aten::sigmoid
# only when: float32 or float64, x < -5.6
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.nn.functional.sigmoid(x)


x = torch.tensor([-16.0])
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
expected = 1.12535162055095e-07  # in float64; eager gives 1.12535e-07
assert abs(got - expected) <= 7.73e-13, f"got {got}, expected {expected}"
