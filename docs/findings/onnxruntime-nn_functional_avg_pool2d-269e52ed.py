# nn.functional.avg_pool2d on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0, 0, 0, 0]: got 1, expected -0.5, allowed error 7.6e-07; it comes from aten::avg_pool2d
# only when: divisor_override=-2
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.nn.functional.avg_pool2d(x, 1, divisor_override=-2)


x = torch.tensor([[[[1.0]]]])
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
got = result[0, 0, 0, 0].item()
expected = -0.5  # in float64; eager gives -0.5
assert abs(got - expected) <= 7.66e-07, f"got {got}, expected {expected}"
