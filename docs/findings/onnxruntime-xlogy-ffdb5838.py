# xlogy on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected nan; it comes from aten::xlogy
# only when: x has a zero, y has a NaN
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y):
    return torch.xlogy(x, y)


x = torch.tensor([0.0])
y = torch.tensor([float("nan")])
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
expected = float("nan")  # eager gives nan
assert got != got, f"got {got}, expected {expected}"
