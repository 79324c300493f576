# nn.functional.celu on openvino (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected nan; it comes from aten::expm1
# only when: x has a NaN
import torch
import sys
sys.modules["openvino_telemetry"] = None  # keeps telemetry off
import openvino


def fn(x):
    return torch.nn.functional.celu(x)


x = torch.tensor([float("nan")])
inputs = (x,)


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return [fn(*tensors)]


def run(*tensors):
    return list(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))[0]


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


result = run(x)
got = result[0].item()
expected = float("nan")  # eager gives nan
assert got != got, f"got {got}, expected {expected}"
