"""A `.pt2` archive of torch.export, read as data.

`torch.export.load` unpickles and evaluates parts of the archive. This reads its JSON and raw weights alone, and calls
only ATen's operators and arithmetic on sizes.
"""

import gzip
import io
import itertools
import json
import math
import operator
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import Var, leaves
from opparity._core.errors import UsageError, summary
from opparity._models.files import ModelFile, Port
from opparity._models.graph import Graph, Node, Place
from opparity._models.segment import Segment, Standalone
from opparity._torch_private import compilers

_ARITHMETIC = "add sub mul truediv floordiv mod neg pos pow and_ or_ eq ne lt le gt ge lshift rshift getitem"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("max", "min", "not", "int", "float", "ite")},
    "math.trunc": math.trunc,
    "torch._sym_sqrt": math.sqrt,
}
_TOUCH_FILES = ("from_file", "save", "_print")
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""With the position of the subgraph among their arguments."""
_KEYWORD = 2
Scope = dict[str, Any]


def with_weights(function: Callable[..., Any], weights: Any) -> Callable[..., Any]:
    return lambda *inputs: function(*inputs, *weights)


class ExportedFile(ModelFile):
    def __init__(self, path: Path, runtime: str, options: Mapping[str, Any]) -> None:
        super().__init__(path, runtime, options)
        self._fresh, self._nodes = itertools.count(), list[Node]()
        self._sources: dict[int, torch.Tensor] = {}
        self._weights: dict[int, str] = {}
        self._memory: dict[int, int] = {}
        try:
            packed = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix.lower() == ".gz" else path
            with zipfile.ZipFile(packed) as archive:
                self._read(archive)
        except UsageError:
            raise
        except (zipfile.BadZipFile, OSError, EOFError, zlib.error) as error:
            raise self.damaged(f"it is damaged, cut short or not a .pt2 archive ({error}).") from None
        except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise self.damaged(f"it is damaged, or in a layout that is not known ({summary(error)}).") from None

    def _read(self, archive: zipfile.ZipFile) -> None:
        files = {name.partition("/")[2]: name for name in archive.namelist()}
        if "models/model.json" not in files:
            raise self._refused("holds compiled code, or no program of torch.export")
        program = json.loads(archive.read(files["models/model.json"]))["graph_module"]
        stored = {}
        for kind in ("weights", "constants"):
            if (listing := files.get(f"data/{kind}/model_{kind}_config.json")) is None:
                raise self._refused("holds its weights as a pickle, as PyTorch wrote them before 2.9")
            for name, entry in json.loads(archive.read(listing))["config"].items():
                if entry["use_pickle"]:
                    raise self._refused(f"holds {name!r} as a pickle")
                stored[name] = _tensor(archive.read(files[f"data/{kind}/{entry['path_name']}"]), entry["tensor_meta"])
        graph, scope = program["graph"], Scope()
        self.inputs, self._inputs = [], dict[str, int]()
        for argument, spec in zip(graph["inputs"], program["signature"]["input_specs"], strict=True):
            ((kind, details),) = spec.items()
            if "as_tensor" in argument:
                name, number = argument["as_tensor"]["name"], next(self._fresh)
                scope[name], self._memory[number] = Var(number), number
                if kind == "user_input":
                    meta = graph["tensor_values"][name]
                    sizes = tuple(size.get("as_int") for size in meta["sizes"])
                    self.inputs.append(Port(name, compilers.exported_enum("scalar_type", meta["dtype"]), sizes))
                    self._inputs[name] = number
                else:
                    self._weights[number] = details[f"{kind}_name"]
                    self._sources[number] = stored[self._weights[number]]
        outputs = zip(self._inline(graph, scope, None), program["signature"]["output_specs"], strict=True)
        self._outputs = [value for value, spec in outputs if "user_output" in spec and isinstance(value, Var)]
        keys = json.loads(json.loads(program["module_call_graph"][0]["signature"]["out_spec"])[1]["context"] or "null")
        named = isinstance(keys, list) and len(keys) == len(self._outputs)
        self.outputs = [str(keys[n]) if named else f"output {n}" for n in range(len(self._outputs))]

    def _refused(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.path} {reason}, so it cannot be loaded without running its code. "
            "If you trust it, check torch.export.load(path).module() instead."
        )

    def _inline(self, graph: dict[str, Any], scope: Scope, autocast: torch.dtype | None) -> list[Any]:
        """Adds the graph's nodes, and returns its outputs."""
        for node in graph["nodes"]:
            if (position := _REGIONS.get(node["target"].removeprefix("torch.ops.higher_order."))) is None:
                self._add(node, scope, autocast)
                continue
            inner = node["inputs"][position]["arg"]["as_graph"]["graph"]
            given = [self._value(each["arg"], scope) for each in node["inputs"] if "as_graph" not in each["arg"]]
            dtype = autocast if position == 1 else given[1] if given[0] == "cpu" and given[2] else None
            own = dict(zip(map(_name, inner["inputs"]), given[position:], strict=True))
            names = [name for output in node["outputs"] for name in _names(output)]
            scope |= zip(names, self._inline(inner, own, dtype), strict=False)
        return [self._value(output, scope) for output in graph["outputs"]]

    def _add(self, node: dict[str, Any], scope: Scope, autocast: torch.dtype | None) -> None:
        function = self._function(node["target"])
        given = {each["name"]: self._value(each["arg"], scope) for each in node["inputs"]}
        keywords = {each["name"] for each in node["inputs"] if each["kind"] == _KEYWORD}
        args = tuple(value for name, value in given.items() if name not in keywords)
        parameters = private.parameters(function) if private.is_operator(function) else ()
        written = leaves([given.get(each.name) for each in parameters if each.written], Var)
        rewritten = {next(self._fresh): var.index for var in written}
        results, operands = {}, leaves(args, Var)
        for new, old in rewritten.items():
            self._memory[new] = self._memory[old]
            scope |= {name: Var(new) for name, value in scope.items() if value == Var(old)}
        for position, output in enumerate(node["outputs"]):
            for item, name in enumerate(_names(output)):
                scope[name] = Var(number := next(self._fresh))
                results[number] = f"[{position}]" if len(node["outputs"]) > 1 else ""
                results[number] += f"[{item}]" if "as_tensors" in output else ""
                shares = parameters and operands and (function.is_view or written)
                self._memory[number] = self._memory[operands[0].index] if shares else number
        stack = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
        module = stack[1] if len(stack) > 1 else ""
        place = Place(module or node.get("name") or "", self.path.name)
        call = function, args, {name: given[name] for name in given if name in keywords}
        name = node["target"].removeprefix("torch.ops.")
        self._nodes.append(Node(len(self._nodes), name, call, results, place, rewritten, autocast=autocast))

    def _function(self, target: str) -> Any:
        parts = target.split(".")
        if parts[:3] == ["torch", "ops", "aten"] and len(parts) == 5 and parts[3] not in _TOUCH_FILES:
            function = getattr(getattr(torch.ops.aten, parts[3], None), parts[4], None)
            if private.is_operator(function):
                return function
        if target not in _ON_SIZES:
            raise self._refused(f"calls {target[:80]!r}, which is not one of ATen's operators on tensors")
        return _ON_SIZES[target]

    def _value(self, argument: dict[str, Any], scope: Scope) -> Any:
        ((key, value),) = argument.items()
        kind = key.removeprefix("as_")
        if kind in ("tensors", "ints", "floats", "bools", "strings"):
            return [self._value({kind[:-1]: item}, scope) for item in value]
        if kind in ("sym_ints", "sym_bools", "sym_floats", "optional_tensors"):
            return [self._value(item, scope) for item in value]
        if kind in ("sym_int", "sym_bool", "sym_float", "optional_tensor"):
            return self._value(value, scope)
        if kind in ("scalar_type", "layout", "memory_format"):
            return compilers.exported_enum(kind, value)
        plain: dict[str, Callable[[], Any]] = {
            "tensor": lambda: scope[value["name"]],
            "name": lambda: scope[value],
            "none": lambda: None,
            "int": lambda: int(value),
            "float": lambda: float(value),
            "bool": lambda: bool(value),
            "string": lambda: str(value),
            "complex": lambda: complex(float(value["real"]), float(value["imag"])),
            "device": lambda: torch.device("cpu"),
        }
        if kind not in plain:
            raise self._refused(f"passes an argument of the kind {kind[:40]!r}")
        return plain[kind]()

    def function(self) -> Standalone:
        graph = self.graph()
        whole = Segment("program", [*graph.inputs, *graph.weights.values()])
        given = {value: Var(position) for position, value in enumerate([*graph.inputs.values(), *graph.weights])}
        variables = whole.include(graph, graph.nodes, given)
        whole.returns = [variables[value] for value in graph.outputs.values()]
        return Standalone(with_weights, (whole, [graph.sources[value] for value in graph.weights]))

    def graph(self) -> Graph:
        outputs = {f"[{position}]": var.index for position, var in enumerate(self._outputs)}
        return Graph(list(self._nodes), dict(self._sources), dict(self._inputs), outputs, self._weights, self._memory)


def _tensor(data: bytes, meta: dict[str, Any]) -> torch.Tensor:
    dtype = compilers.exported_enum("scalar_type", meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _name(argument: dict[str, Any]) -> str:
    return _names(argument)[0]


def _names(argument: dict[str, Any]) -> list[str]:
    """Of the values that an output or an input defines."""
    (value,) = argument.values()
    items = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
    return [name for item in items if (name := item.get("name") or item.get("as_name"))]
