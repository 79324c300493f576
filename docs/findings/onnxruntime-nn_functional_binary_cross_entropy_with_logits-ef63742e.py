# nn.functional.binary_cross_entropy_with_logits on onnxruntime (cpu, torch 2.13.0+cpu)
# result: got inf, expected 20, allowed error 6.6e-05; it comes from aten::binary_cross_entropy_with_logits
# only when: |x| > 8.5
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, target):
    return torch.nn.functional.binary_cross_entropy_with_logits(x, target)


x = torch.full((35,), -20.0)
target = torch.ones((35,))
inputs = (x, target)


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
result = run(x, target)
got = torch.as_tensor(result).item()
expected = 20.000000002061157  # in float64; eager gives 20
assert abs(got - expected) <= 6.67e-05, f"got {got}, expected {expected}"
