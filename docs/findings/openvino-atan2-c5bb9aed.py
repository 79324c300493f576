# atan2 on openvino (cpu, torch 2.13.0+cpu)
# result[1]: got nan, expected -2.35619, allowed error 6.1e-06 (2 of 2 elements); it comes from aten::atan2
# only when: y has an infinity
import torch
import sys
sys.modules["openvino_telemetry"] = None  # keeps telemetry off
import openvino


def fn(x, y):
    return torch.atan2(x, y)


x = torch.tensor([-0.0, float("-inf")])
y = torch.full((2,), float("-inf"))
inputs = (x, y)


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


result = run(x, y)
got = result[1].item()
expected = -2.356194490192345  # in float64; eager gives -2.35619
assert abs(got - expected) <= 6.11e-06, f"got {got}, expected {expected}"
