# masked.logsumexp on onnxruntime (cpu, torch 2.13.0+cpu)
# result[0]: got -inf, expected -2999.31, allowed error 0.0061
# only when: x < -95, mask is given, dim=(0, -1)
import torch
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
from typing import Any
import torch.masked


short_name = 'logsumexp'


def wrapper(op, input, *args, **kwargs):
    """Gradcheck wrapper for masked operations.

    When mask is specified, replaces masked-out elements with zeros.

    Use for operations that produce non-finite masked-out elements,
    for instance, for minimum and maximum reductions.
    """
    output = op(input, *args, **kwargs)
    mask = kwargs.get("mask")
    if mask is not None:
        output_mask = torch.masked._output_mask(op, input, *args, **kwargs)
        output = torch.where(output_mask, output, output.new_zeros([]))
    return output


readings = []


def well_defined(op: 'Function', *args: Any, **kwargs: Any) -> Any:
    def named(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    # A wrapper may go by the operator's name, which another implementation need not have.
    named.__name__ = short_name
    result = wrapper(named, *args, **kwargs) if wrapper else op(*args, **kwargs)
    return [reading(result) for reading in readings] if readings else result


def fn(x, mask):
    return (well_defined)(torch.masked.logsumexp, x, mask=mask, dim=(0, -1))


x = torch.full((2, 1, 2), -3000.0)
mask = torch.tensor([[[False, True]], [[True, False]]])
inputs = (x, mask)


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
result = run(x, mask)
got = result[0].item()
expected = -2999.30685281944  # in float64; eager gives -2999.31
assert abs(got - expected) <= 0.00611, f"got {got}, expected {expected}"
