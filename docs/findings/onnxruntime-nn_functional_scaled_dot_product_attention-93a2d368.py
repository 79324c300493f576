# nn.functional.scaled_dot_product_attention on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0, 0, 0, 0]: got 1, expected 0, allowed error 1.5e-36
# only when: attn_mask is given
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y, z, attn_mask):
    return torch.nn.functional.scaled_dot_product_attention(x, y, z, attn_mask=attn_mask)


x = torch.tensor([[[[1.0]]]])
y = torch.tensor([[[[1.0]]]])
z = torch.tensor([[[[1.0]]]])
attn_mask = torch.tensor([[False]])
inputs = (x, y, z, attn_mask)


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
result = run(x, y, z, attn_mask)
got = result[0, 0, 0, 0].item()
expected = 0.0  # in float64; eager gives 0
assert abs(got - expected) <= 1.52e-36, f"got {got}, expected {expected}"
