# nn.functional.adaptive_avg_pool1d on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0, 0, 2]: got 1, expected 1.03333, allowed error 2e-06
# only when: after 1 earlier call with x of shape [1, 1, 6]
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.nn.functional.adaptive_avg_pool1d(x, (3,))


x = torch.tensor([[[1.5409961, -0.2934289, -2.1787894, 0.56843126, -1.0845224, -1.3985955]]])
inputs = (x,)


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return [fn(*tensors)]


def run(*tensors):
    return list(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))[0]


model = Model()
program = torch.export.export(model, tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs), dynamic_shapes=(tuple([torch.export.Dim.AUTO for size in t.shape] for t in inputs),))
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
converted = torch.onnx.export(program, opset_version=20, verbose=False)
open_session = lambda proto: onnxruntime.InferenceSession(proto, options, ['CPUExecutionProvider'])
converted.initialize_inference_session(open_session)
execute = lambda tensors: converted(*tensors)
result = run(x)  # an earlier call

x = torch.tensor([[[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.1]]])
result = run(x)
got = result[0, 0, 2].item()
expected = 1.0333333412806194  # in float64; eager gives 1.03333
assert abs(got - expected) <= 2.04e-06, f"got {got}, expected {expected}"
