# native_layer_norm on onnxruntime (cpu, torch 2.13.0+cpu)
# dtype of result[1]: got float32, expected float64
# only when: float64 or bfloat16 or float16
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return torch.native_layer_norm(x, (1,), None, None, 1e-05)


x = torch.empty((0, 1), dtype=torch.float64)
inputs = (x,)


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
result = run(x)
got, expected = result[1].dtype, torch.float64
assert got == expected, f"got {got}, expected {expected}"
