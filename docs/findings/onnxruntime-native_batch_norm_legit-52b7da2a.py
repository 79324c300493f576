# _native_batch_norm_legit on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0][0, 0]: got 1.18687, expected 1, allowed error 0.00038 (2 of 2 elements)
# always: no simpler call that was tried passes
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y, z, x4, x5):
    return torch._native_batch_norm_legit(x, y, z, x4, x5, True, 0.5, 1e-05)


x = torch.ones((2, 1))
y = torch.tensor([1.0])
z = torch.tensor([1.0])
x4 = torch.tensor([0.7962969])
x5 = torch.tensor([1.1882744])
inputs = (x, y, z, x4, x5)


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return list(fn(*tensors))


def run(*tensors):
    return list(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))


model = Model()
program = torch.export.export(model, tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs))
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
converted = torch.onnx.export(program, opset_version=20, verbose=False)
open_session = lambda proto: onnxruntime.InferenceSession(proto, options, ['CPUExecutionProvider'])
converted.initialize_inference_session(open_session)
execute = lambda tensors: converted(*tensors)
result = run(x, y, z, x4, x5)
got = result[0][0, 0].item()
expected = 1.0  # in float64; eager gives 1
assert abs(got - expected) <= 0.000384, f"got {got}, expected {expected}"
