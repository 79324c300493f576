# hann_window on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected 1, allowed error 1.8e-06
# always: no simpler call that was tried passes
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn():
    return torch.hann_window(1)


inputs = ()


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
result = run()
got = result[0].item()
expected = 1.0  # in float64; eager gives 1
assert abs(got - expected) <= 1.79e-06, f"got {got}, expected {expected}"
