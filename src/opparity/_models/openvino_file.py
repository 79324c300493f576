"""A file in OpenVINO: as a whole, and one operation at a time."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from opparity._cases.case import Var
from opparity._core.errors import UsageError
from opparity._models.files import ModelFile, Port
from opparity._models.graph import Graph, Node, Place
from opparity._models.segment import Standalone
from opparity._targets.openvino import TYPES, OpenVino, last_line


def openvino_model(path: str, device: str, config: Any) -> Callable[..., Any]:
    import sys

    if "openvino" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    # Cores that end out of order leave a freed signal stack in place, and the next signal then crashes.
    compiled = vars(openvino).setdefault("_one_core", openvino.Core()).compile_model(path, device, config)

    def run(*tensors: torch.Tensor) -> Any:
        return [torch.tensor(output) for output in compiled([t.contiguous().numpy() for t in tensors]).to_tuple()]

    return run


def openvino_nodes(path: str, device: str, config: Any) -> Callable[..., Any]:
    import sys

    if "openvino" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    import openvino.opset13 as opset

    core, compiled = vars(openvino).setdefault("_one_core", openvino.Core()), {}
    operations = core.read_model(path).get_ordered_ops()

    def run(index: int, inputs: Any) -> Any:
        arrays = {port: tensor.detach().contiguous().numpy() for port, tensor in inputs.items()}
        sizes = {port: array for port, array in arrays.items() if array.dtype.kind == "i" and array.size <= 8}
        fed = {port: array for port, array in arrays.items() if port not in sizes}
        key = repr((index, sizes, [array.shape for array in fed.values()]))
        if key not in compiled:
            operation = operations[index]
            parameters = {port: opset.parameter(array.shape, array.dtype) for port, array in fed.items()}
            for port, source in (parameters | {port: opset.constant(array) for port, array in sizes.items()}).items():
                operation.input(port).replace_source_output(source.output(0))
            model = openvino.Model(operation.outputs(), list(parameters.values()))
            model.validate_nodes_and_infer_types()
            compiled[key] = core.compile_model(model, device, config)
        return [torch.tensor(output) for output in compiled[key](list(fed.values())).to_tuple()]

    return run


class OpenVinoFile(ModelFile):
    def __init__(self, path: Path, runtime: str, options: Mapping[str, Any]) -> None:
        super().__init__(path, runtime, options)
        target = OpenVino("", options, "cpu")
        self._arguments = str(path), target.options["device"], target.config
        try:
            self._model = target.core.read_model(path)
        except RuntimeError as error:
            lacking = path.suffix.lower() == ".xml" and not path.with_suffix(".bin").is_file()
            cause = f"its weights are in {path.with_suffix('.bin').name!r}, which is missing from {path.parent}."
            raise self.damaged(cause if lacking else f"it is damaged or no model ({last_line(error)})") from None
        self.inputs = [self._port(port, target.openvino) for port in self._model.inputs]
        self.outputs = [_name(port) for port in self._model.outputs]

    def _port(self, port: Any, openvino: Any) -> Port:
        dtypes = [dtype for dtype, name in TYPES.items() if getattr(openvino.Type, name) == port.element_type]
        if dtypes in ([], [torch.bfloat16]):
            raise UsageError(f"The input {_name(port)!r} of {self.path.name} has a type that NumPy cannot pass to it.")
        shape = port.partial_shape
        sizes = None if shape.rank.is_dynamic else tuple(d.get_length() if d.is_static else None for d in shape)
        return Port(_name(port), dtypes[0], sizes)

    def function(self) -> Standalone:
        try:
            return Standalone(openvino_model, self._arguments)
        except RuntimeError as error:
            raise self.damaged(last_line(error)) from None

    def graph(self) -> Graph:
        """Constants, and what is computed from them alone, stay inside the operations that read them."""
        run, fresh, nodes = Standalone(openvino_nodes, self._arguments), itertools.count(), list[Node]()
        numbers = {_key(port): next(fresh) for port in self._model.inputs}
        inputs = dict(zip((port.name for port in self.inputs), numbers.values(), strict=True))
        returned = [_key(result.input_value(0)) for result in self._model.get_results()]
        for index, operation in enumerate(self._model.get_ordered_ops()):
            keys = map(_key, operation.input_values())
            operands = {port: Var(numbers[key]) for port, key in enumerate(keys) if key in numbers}
            made = [_key(port) for port in operation.outputs()]
            if operation.get_type_name() not in ("Parameter", "Result") and (operands or set(made) & set(returned)):
                numbers |= {key: next(fresh) for key in made}
                results = {numbers[key]: f"[{position}]" for position, key in enumerate(made)}
                place = Place(operation.friendly_name, self.path.name)
                nodes.append(Node(len(nodes), operation.get_type_name(), (run, (index, operands), {}), results, place))
        return Graph(nodes, {}, inputs, {f"[{n}]": numbers[key] for n, key in enumerate(returned)}, {})


def _key(port: Any) -> tuple[str, int]:
    return port.get_node().get_name(), port.get_index()


def _name(port: Any) -> str:
    """A port may have several, of which the converter's own are numbers."""
    return min(port.get_names(), key=lambda name: (name.isdigit(), name), default=port.get_node().friendly_name)
