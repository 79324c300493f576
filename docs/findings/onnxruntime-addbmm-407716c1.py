# addbmm on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0, 0]: got -9164578981495774207, expected -9164578981495774712
# only when: int64, z < -9e18
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y, z):
    return torch.addbmm(x, y, z)


x = torch.tensor([[1]])
y = torch.tensor([[[1]]])
z = torch.tensor([[[-9164578981495774713]]])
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
got = result[0, 0].item()
expected = -9164578981495774712  # eager gives -9164578981495774712
assert got == expected, f"got {got}, expected {expected}"
