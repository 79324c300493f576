# pow on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 9227446944279200, expected 9227446944279201
# only when: int64, |x| > 96
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y):
    return torch.pow(x, y)


x = torch.tensor([99])
y = torch.tensor([8])
inputs = (x, y)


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
result = run(x, y)
got = result[0].item()
expected = 9227446944279201  # eager gives 9227446944279201
assert got == expected, f"got {got}, expected {expected}"
