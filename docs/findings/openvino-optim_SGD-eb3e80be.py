# optim.SGD on openvino (cpu, torch 2.13.0+cpu)
# result[0][0]: got 1, expected 1.1, allowed error 1.8e-06
# only when: foreach=True
import torch
import sys
sys.modules["openvino_telemetry"] = None  # keeps telemetry off
import openvino
from collections.abc import Callable
from typing import Any


def take_steps(kind: Callable[..., Any], histories: list[list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """Each history is a parameter, then its gradient at each step. One that ends early has no gradient from then on."""
    parameters = [torch.nn.Parameter(history[0]) for history in histories]
    optimizer = kind(parameters, **options)
    for step in range(1, max(map(len, histories))):
        for parameter, history in zip(parameters, histories, strict=True):
            parameter.grad = history[step].clone() if step < len(history) else None
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def fn(x, y):
    return (take_steps)(torch.optim.SGD, [[x, y]], lr=0.1, foreach=True, maximize=True)


x = torch.tensor([1.0])
y = torch.tensor([1.0])
inputs = (x, y)


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return list(fn(*tensors))


def run(*tensors):
    return list(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))


model = Model()
program = torch.export.export(model, tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs))
converted = openvino.convert_model(program)
names = program.graph_signature.user_inputs
used = [names.index(parameter.friendly_name) for parameter in converted.get_parameters()]
converted.reshape({port: list(inputs[index].shape) for port, index in enumerate(used)})
compiled = openvino.Core().compile_model(converted, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})


def execute(tensors):
    # NumPy has no bfloat16, so OpenVINO labels those arrays as float16.
    request = compiled.create_infer_request()
    for port, t in zip(compiled.inputs, [tensors[index] for index in used]):
        request.set_tensor(port, openvino.Tensor(port.element_type, list(t.shape)))
        request.get_tensor(port).data[...] = (t.view(torch.float16) if t.dtype == torch.bfloat16 else t).numpy()
    request.infer()
    for out in request.output_tensors:
        t = torch.tensor(out.data)
        yield t.view(torch.bfloat16) if out.element_type == openvino.Type.bf16 else t


result = run(x, y)
got = result[0][0].item()
expected = 1.1  # in float64; eager gives 1.1
assert abs(got - expected) <= 1.86e-06, f"got {got}, expected {expected}"
