# nn.functional.conv3d on onnxruntime (cpu, torch 2.13.0+cpu)
# raises Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node.
# Name:'node_conv3d_1' Status Message: conv.cc:275 Compute Conv : bias must be a 1D tensor of size
# output_channels (2), but the reference does not
# only when: weight.shape[0] is 2 or more
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x, weight):
    return torch.nn.functional.conv3d(x, weight)


x = torch.tensor([[[[[1.0]]]]])
weight = torch.ones((2, 1, 1, 1, 1))
inputs = (x, weight)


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
result = run(x, weight)
