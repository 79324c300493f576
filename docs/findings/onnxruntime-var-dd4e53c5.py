# var on onnxruntime (cpu, torch 2.13.0+cpu)
# result: got inf, expected 3e+38, allowed error 6.7e+32; an intermediate leaves the range; it comes from
# aten::var
# only when: float32 or bfloat16, |x| > 2.2e19
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.var(x)


x = torch.tensor([3e+19, 1.0, 1.0])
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
got = torch.as_tensor(result).item()
expected = 3.0000002082061976e+38  # in float64; eager gives 3e+38
assert abs(got - expected) <= 6.79e+32, f"got {got}, expected {expected}"
