# remainder on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got 0.00400007, expected 0.00400004, allowed error 4.3e-09; it comes from aten::remainder
# only when: float32, at values such as x = 1 and y = 0.083
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y):
    return torch.remainder(x, y)


x = torch.tensor([1.0])
y = torch.tensor([0.083])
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
expected = 0.004000037908554077  # in float64; eager gives 0.00400004
assert abs(got - expected) <= 4.33e-09, f"got {got}, expected {expected}"
