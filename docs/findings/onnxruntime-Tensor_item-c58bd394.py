# Tensor.item on onnxruntime (cpu, torch 2.13.0+cpu)
# result: got 2.9000001, expected 2.9, allowed error 1.2e-14; only as precise as float32
# only when: float64
import torch
import copy
import dataclasses
from collections.abc import Mapping
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def fn(x):
    return x.item()


x = torch.tensor(2.9000000000000004, dtype=torch.float64)
inputs = (x,)


def walk(value, change):
    """A nested result with `change(leaf)` for each leaf that the graph computes."""
    if isinstance(value, tuple | list):
        return [walk(item, change) for item in value]
    if isinstance(value, Mapping):
        return {key: walk(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, walk(getattr(value, field.name), change))
    return change(value) if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool) else value


class Model(torch.nn.Module):
    def forward(self, *tensors):
        global traced
        traced, leaves = fn(*tensors), []
        walk(traced, leaves.append)
        return [x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=numbers[type(x)]) for x in leaves]


def run(*tensors):
    outputs = iter(execute(tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in tensors)))
    return walk(traced, lambda leaf: (torch.view_as_complex if leaf.is_complex() else torch.clone)(next(outputs)) if torch.is_tensor(leaf) else next(outputs).item())


numbers = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
model = Model()
program = torch.export.export(model, tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs))
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
converted = torch.onnx.export(program, opset_version=20, verbose=False)
open_session = lambda proto: onnxruntime.InferenceSession(proto, options, ['CPUExecutionProvider'])
converted.initialize_inference_session(open_session)
execute = lambda tensors: converted(*tensors)
result = run(x)
got = torch.as_tensor(result).item()
expected = 2.9000000000000004  # in float64; eager gives 2.9
assert abs(got - expected) <= 1.17e-14, f"got {got}, expected {expected}"
