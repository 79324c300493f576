# nn.Dropout on onnxruntime (cpu, torch 2.13.0+cpu)
# raises Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Dropout node.
# Name:'node_native_dropout__1' Status Message:
# /onnxruntime_src/onnxruntime/core/providers/cpu/nn/dropout_op.h:42 float onnxruntime::{anonymous}::GetRa, but
# the reference does not
# only when: in training mode
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


subject = torch.nn.Dropout(p=1.0).train(True)


def fn(x):
    return subject(x)


x = torch.tensor([1.0])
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
