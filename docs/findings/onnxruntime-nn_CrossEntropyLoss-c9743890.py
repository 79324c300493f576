# nn.CrossEntropyLoss on onnxruntime (cpu, torch 2.13.0+cpu)
# result: got 21, expected 19.95, allowed error 5.7e-05
# always: no simpler call that was tried passes
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


subject = torch.nn.CrossEntropyLoss(label_smoothing=0.1).train(True)


def fn(x, y):
    return subject(x, y)


x = torch.tensor([[1.0, -20.0]])
y = torch.tensor([1])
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
got = torch.as_tensor(result).item()
expected = 19.95000000075826  # in float64; eager gives 19.95
assert abs(got - expected) <= 5.72e-05, f"got {got}, expected {expected}"
