# scatter_reduce on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 3, expected 2, allowed error 3.2e-06
# always: no simpler call that was tried passes
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y, z):
    return torch.scatter_reduce(x, -1, y, z, 'mean')


x = torch.tensor([1.0])
y = torch.tensor([0])
z = torch.tensor([3.0])
inputs = (x, y, z)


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
result = run(x, y, z)
got = result[0].item()
expected = 2.0  # in float64; eager gives 2
assert abs(got - expected) <= 3.26e-06, f"got {got}, expected {expected}"
