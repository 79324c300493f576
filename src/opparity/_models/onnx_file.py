"""An ONNX file in ONNX Runtime: as a whole, with the session's optimisations, and one node at a time."""

import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError

from opparity._cases.case import Var
from opparity._core.errors import UsageError
from opparity._models.files import ModelFile, Port
from opparity._models.graph import Graph, Node, Place
from opparity._models.segment import Standalone
from opparity._targets.onnxruntime import OnnxRuntime


def onnx_model(path: str, level: str, provider: Any) -> Callable[..., Any]:
    import gzip
    import os
    import pathlib

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.path.dirname(path))  # noqa: PTH120
    model = gzip.decompress(pathlib.Path(path).read_bytes()) if path.lower().endswith(".gz") else path
    options.add_session_config_entry("session.load_model_format", "ONNX")
    session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)

    def run(*tensors: torch.Tensor) -> Any:
        feed = {port.name: t.contiguous().numpy() for port, t in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.tensor(output) for output in session.run(None, feed)]

    return run


def onnx_nodes(path: str, level: str, provider: Any) -> Callable[..., Any]:
    import gzip
    import os
    import pathlib

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    data = pathlib.Path(path).read_bytes()
    whole = onnx.load_model_from_string(gzip.decompress(data) if path.lower().endswith(".gz") else data)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    sessions = {}

    def described(name: str, value: Any) -> Any:
        many = isinstance(value, list)
        make = onnx.helper.make_tensor_sequence_value_info if many else onnx.helper.make_tensor_value_info
        return make(name, onnx.helper.np_dtype_to_tensor_dtype((value[0] if many else value).dtype), None)

    def converted(value: Any, convert: Any) -> Any:
        return [convert(item) for item in value] if isinstance(value, list) else convert(value)

    def run(index: int, inputs: Any) -> Any:
        feed = {name: converted(value, lambda t: t.detach().contiguous().numpy()) for name, value in inputs.items()}
        if index not in sessions:
            node = whole.graph.node[index]
            outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
            graph = onnx.helper.make_graph([node], "node", [described(*pair) for pair in feed.items()], outputs)
            model = onnx.helper.make_model(graph, opset_imports=whole.opset_import, functions=whole.functions)
            model.ir_version = whole.ir_version
            sessions[index] = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])
        return [converted(output, torch.tensor) for output in sessions[index].run(None, feed)]

    return run


class OnnxFile(ModelFile):
    def __init__(self, path: Path, runtime: str, options: Mapping[str, Any]) -> None:
        super().__init__(path, runtime, options)
        target = OnnxRuntime("", options, "cpu")
        self._arguments = str(path), target.level, target.provider
        graph = self._model().graph
        for tensor in filter(onnx.external_data_helper.uses_external_data, graph.initializer):
            self._require_data(onnx.external_data_helper.ExternalDataInfo(tensor))
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = [self._port(value) for value in graph.input if value.name not in weights]
        self.outputs = [value.name for value in graph.output]

    def _model(self) -> onnx.ModelProto:
        try:
            data = self.path.read_bytes()
            model = onnx.load_model_from_string(gzip.decompress(data) if self.path.suffix.lower() == ".gz" else data)
        except (DecodeError, OSError, EOFError, zlib.error) as error:
            raise self.damaged(f"it is damaged, cut short or not an ONNX model ({error}).") from None
        if not (model.graph.output and model.opset_import):
            raise self.damaged("it is cut short or not an ONNX model: it has no outputs, or names no opset.")
        return model

    def _require_data(self, stored: Any) -> None:
        file = self.path.parent / stored.location
        if not file.is_file():
            raise self.damaged(f"its weights are in {stored.location!r}, which is missing from {self.path.parent}.")
        if file.stat().st_size < (stored.offset or 0) + (stored.length or 0):
            raise self.damaged(f"its data file {stored.location!r} is cut short.")

    def _port(self, value: onnx.ValueInfoProto) -> Port:
        kind = value.type.tensor_type
        dtype = kind.elem_type and onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if not dtype or dtype.kind not in "biuf" or dtype.isbuiltin != 1:
            raise UsageError(f"The input {value.name!r} of {self.path.name} has a type that NumPy cannot pass to it.")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        return Port(value.name, getattr(torch, dtype.name), shape if kind.HasField("shape") else None)

    def function(self) -> Standalone:
        try:
            return Standalone(onnx_model, self._arguments)
        except Exception as error:
            raise self.damaged(error) from None

    def graph(self) -> Graph:
        model, run, fresh = self._model(), Standalone(onnx_nodes, self._arguments), itertools.count()
        onnx.external_data_helper.load_external_data_for_model(model, str(self.path.parent))
        numbers = {port.name: next(fresh) for port in self.inputs}
        inputs, sources, weights, nodes = dict(numbers), {}, {}, list[Node]()
        for tensor in model.graph.initializer:
            numbers[tensor.name] = number = next(fresh)
            sources[number], weights[number] = _tensor(tensor), tensor.name
        for index, node in enumerate(model.graph.node):
            outputs = list(filter(None, node.output))
            operands = {name: Var(numbers[name]) for name in _read_by(node) if name in numbers}
            numbers |= {name: next(fresh) for name in outputs}
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                sources[numbers[outputs[0]]] = _tensor(node.attribute[0].t)
            else:
                results = {numbers[name]: f"[{position}]" for position, name in enumerate(outputs)}
                place = Place(node.name or outputs[0], self.path.name)
                nodes.append(Node(len(nodes), node.op_type, (run, (index, operands), {}), results, place))
        return Graph(nodes, sources, inputs, {f"[{n}]": numbers[name] for n, name in enumerate(self.outputs)}, weights)


def _tensor(stored: onnx.TensorProto) -> torch.Tensor:
    return torch.from_numpy(np.array(onnx.numpy_helper.to_array(stored)))


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    """A branch or a loop's body may read any value around it."""
    yield from node.input
    for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
        yield from (value.name for value in graph.output)
        yield from (name for inner in graph.node for name in _read_by(inner))
