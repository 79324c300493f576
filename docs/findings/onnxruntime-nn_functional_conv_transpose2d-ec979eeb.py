# nn.functional.conv_transpose2d on onnxruntime (cpu, torch 2.13.0+cpu)
# raises InvalidArgument: [ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Non-zero status code returned while
# running ConvTranspose node. Name:'node_convolution' Status Message: Computed output shape is inconsistent with
# input spatial dimensions. output_padding (1) may , but the reference does not
# only when: output_padding=1
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, y):
    return torch.nn.functional.conv_transpose2d(x, y, output_padding=1, dilation=2)


x = torch.tensor([[[1.0]]])
y = torch.tensor([[[[1.0]]]])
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
