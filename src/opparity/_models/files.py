"""A model file as a subject: which runtime reads it, and how its inputs and outputs meet the reference's."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opparity._cases.case import dtype_name
from opparity._core.errors import UsageError
from opparity._core.text import abridged, plural
from opparity._models.graph import Graph

_READERS = {
    "onnxruntime": ("opparity._models.onnx_file", "OnnxFile"),
    "openvino": ("opparity._models.openvino_file", "OpenVinoFile"),
    "export": ("opparity._models.exported_file", "ExportedFile"),
}
_RUNTIMES = {".onnx": ("onnxruntime", "openvino"), ".xml": ("openvino",), ".pt2": ("export",)}
"""By suffix, with the default first."""
_CONVERTED = {torch.int64: (torch.int32,), torch.int32: (torch.int64,), torch.float32: (torch.float16, torch.bfloat16)}


class Port(NamedTuple):
    """An input of a file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None
    """None stands for a free dimension, or for a free rank."""

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(n in (None, m) for n, m in zip(self.shape, shape, strict=True))


class ModelFile(ABC):
    inputs: list[Port]
    outputs: list[str]

    def __init__(self, path: Path, runtime: str, options: Mapping[str, Any]) -> None:
        """`options` are those of the target that is named for the runtime."""
        self.path, self.runtime, self.options = path, runtime, options

    @abstractmethod
    def function(self) -> Callable[..., list[torch.Tensor]]:
        """The whole model, from its inputs in their order to its outputs. A repro can hold it."""

    @abstractmethod
    def graph(self) -> Graph:
        """With the inputs under their own names, as yet without values, and the outputs under `[0]`, `[1]`, ..."""

    def damaged(self, cause: object) -> UsageError:
        return UsageError(f"{self.path} cannot be loaded: {' '.join(str(cause).split())[:300]}")


def is_path(subject: Any) -> bool:
    return isinstance(subject, str | os.PathLike)


def suffix_of(name: str | os.PathLike[str]) -> str | None:
    """That of a model file."""
    suffix = Path(Path(name).name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _RUNTIMES else None


def open_file(path: Path, target: str, options: Mapping[str, Any]) -> ModelFile:
    """In the runtime that `target` names, or in the file's own if that is `eager`."""
    if not path.is_file():
        raise UsageError(
            f"{path} is a folder. Name the model's file." if path.is_dir() else f"There is no file {path}."
        )
    if (suffix := suffix_of(path)) is None:
        raise UsageError(f"{path} is not a model file that opparity reads: .onnx, OpenVINO's .xml, or .pt2.")
    with path.open("rb") as file:
        if (start := file.read(24)) in (b"", b"version https://git-lfs."):
            raise UsageError(f"{path} is {'a Git LFS pointer. Fetch it with git lfs pull' if start else 'empty'}.")
    runtime = _RUNTIMES[suffix][0] if target == "eager" else target
    if runtime not in _RUNTIMES[suffix]:
        raise UsageError(f"The {target} target cannot run {path.name}. Leave the target out.")
    if path.suffix.lower() == ".gz" and runtime == "openvino":
        raise UsageError(f"{path} is compressed, and OpenVINO cannot read that. Unpack it with gunzip.")
    if runtime != "export" and find_spec(runtime) is None:
        raise UsageError(f'{path.name} needs {runtime}. In opparity\'s checkout, run: pip install ".[{runtime}]"')
    module, kind = _READERS[runtime]
    return getattr(import_module(module), kind)(path.absolute(), runtime, options)


@dataclass(frozen=True)
class Binding:
    """A file that stands in for a reference."""

    file: ModelFile
    arguments: tuple[int, ...]
    """For each of the file's inputs, the position of its tensor among the call's."""
    results: dict[int, str]
    """For the file's outputs that have one, by position, the path of its counterpart in the reference's result."""
    notes: tuple[str, ...]
    example: tuple[tuple[int, ...], ...]
    """The shapes of the file's inputs in the given call."""

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Free dimensions that are equal in the given call must stay so, since a file seldom says which are tied."""
        lengths: dict[int, int] = {}
        for port, position, example in zip(self.file.inputs, self.arguments, self.example, strict=True):
            sizes = zip(port.shape or [None] * len(example), example, shapes[position], strict=False)
            tied = all(lengths.setdefault(given, now) == now for fixed, given, now in sizes if fixed is None)
            if not (tied and port.takes(shapes[position])):
                return False
        return True

    @property
    def has_free_sizes(self) -> bool:
        return any(port.shape is None or None in port.shape for port in self.file.inputs)


Named = Sequence[tuple[str, int, torch.Tensor]]
"""The call's tensors in the order of the reference's parameters, each with its name and its position in the call."""


def bind(file: ModelFile, given: Named, returned: Mapping[str, torch.Tensor]) -> Binding:
    """By name where the names agree, and otherwise by order. `returned` are the reference's outputs, by path."""
    name, ports = file.path.name, [port.name for port in file.inputs]
    chosen = _paired(ports, [own for own, _, _ in given])
    if len(chosen) < len(ports) or (len(given) > len(ports) and not set(ports) <= {own for own, _, _ in given}):
        raise UsageError(
            f"{name} takes {plural(len(ports), 'input')} ({abridged(ports)}), and the call has "
            f"{plural(len(given), 'tensor')} ({abridged([own for own, _, _ in given])})."
        )
    for number, port in enumerate(file.inputs):
        _require_fit(name, port, given[chosen[number]][0], given[chosen[number]][2])
    paths = list(returned)
    results = _paired(file.outputs, [path.strip("[]'.") for path in paths])
    if not results:
        raise UsageError(f"Nothing can be compared: {name} or the reference returns no tensor.")
    lists = {
        f"{name} does not take {{}}": [own for n, (own, _, _) in enumerate(given) if n not in chosen.values()],
        f"{name} has no counterpart of {{}}, so that is not compared": [
            f"result{path}" for n, path in enumerate(paths) if n not in results.values()
        ],
        "the reference has no counterpart of the output {}, so that is not compared": [
            output for n, output in enumerate(file.outputs) if n not in results
        ],
    }
    return Binding(
        file,
        tuple(given[chosen[number]][1] for number in range(len(ports))),
        {number: paths[results[number]] for number in sorted(results)},
        tuple(text.replace("{}", abridged(names, 4)) for text, names in lists.items() if names),
        tuple(tuple(given[chosen[number]][2].shape) for number in range(len(ports))),
    )


def _paired(wanted: Sequence[str], offered: Sequence[str]) -> dict[int, int]:
    pairs = {number: offered.index(name) for number, name in enumerate(wanted) if name in offered}
    left = (number for number in range(len(wanted)) if number not in pairs)
    return pairs | dict(zip(list(left), [n for n in range(len(offered)) if n not in pairs.values()], strict=False))


def _require_fit(file: str, port: Port, name: str, tensor: torch.Tensor) -> None:
    where = f"The input {port.name!r} of {file}"
    if not port.takes(tensor.shape):
        shape = ", ".join("any" if size is None else str(size) for size in port.shape or ())
        raise UsageError(f"{where} has the shape [{shape}], and {name} has {list(tensor.shape)}.")
    converts = port.dtype in _CONVERTED.get(tensor.dtype, ())
    if port.dtype != tensor.dtype and not (
        converts and (tensor.is_floating_point() or tensor.to(port.dtype).eq(tensor).all())
    ):
        raise UsageError(f"{where} is {dtype_name(port.dtype)}, and {name} is {dtype_name(tensor.dtype)}.")


def called_like_reference(model: Any, arguments: Any, dtypes: Any, results: Any) -> Callable[..., Any]:
    def tensors_in(value: Any) -> Any:
        items = value.values() if hasattr(value, "keys") else value if isinstance(value, tuple | list) else ()
        items = vars(value).values() if hasattr(value, "__dataclass_fields__") else items
        return [value] if isinstance(value, torch.Tensor) else [t for item in items for t in tensors_in(item)]

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        outputs = model(*[tensors[n].detach().to(dtype) for n, dtype in zip(arguments, dtypes, strict=True)])
        return [outputs[n] for n in results]

    return call
