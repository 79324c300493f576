# nn.functional.cosine_similarity on onnxruntime (cpu, torch 2.13.0+cpu)
# dtype of result: got float32, expected float16
# only when: float16
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y):
    return torch.nn.functional.cosine_similarity(x, y)


x = torch.tensor([[1.0]], dtype=torch.float16)
y = torch.tensor([[1.0]], dtype=torch.float16)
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
got, expected = result.dtype, torch.float16
assert got == expected, f"got {got}, expected {expected}"
