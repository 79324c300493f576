"""Objects that are not cut from a file: those reached by name, and those rebuilt from their state."""

import builtins
import dataclasses
import enum
import functools
import inspect
import itertools
import keyword
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from opparity._repro.literals import Sidecar, display, literal, tensor_literal
from opparity._repro.sources import NotCapturable, is_installed
from opparity._torch_private import compilers

if TYPE_CHECKING:
    from opparity._repro.capture import Capture

_TORCH_NAMESPACES = ("", ".nn.functional", ".special", ".linalg", ".fft", ".nn", ".nn.init", ".optim", ".autograd")
_REGISTRIES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")


def installed_path(value: Any) -> tuple[str, str] | None:
    """The module to import, and the dotted path inside it, that lead to this very object."""
    if id(value) in _torch_paths():
        return "torch", _torch_paths()[id(value)]
    if type(value).__module__ == "torch._ops" and _lookup(torch.ops, str(value)) is value:
        return "torch", f"ops.{value}"
    if isinstance(value, type) and value.__module__ == "builtins" and not hasattr(builtins, value.__name__):
        return next((("types", name) for name in types.__all__ if getattr(types, name) is value), None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    home = getattr(getattr(value, "__objclass__", value), "__module__", None) or type(value).__module__
    if not isinstance(name, str) or not is_installed(home):
        return None
    modules = [home.lstrip("_"), *itertools.accumulate(home.split("."), "{}.{}".format)]
    for module in sorted(modules, key=len):
        for path in (name, name.rpartition(".")[2]):
            if _lookup(sys.modules.get(module), path) is value and is_installed(module):
                return module, path
    return None


def import_line(name: str, value: object) -> str | None:
    """The import that binds `name` to `value`, if there is one."""
    if isinstance(value, types.ModuleType) and is_installed(dotted := value.__name__) and dotted in sys.modules:
        return f"import {dotted}" if dotted == name else f"import {dotted} as {name}"
    home, _, last = ".".join(installed_path(value) or ()).rpartition(".")
    importable = last == name and getattr(sys.modules.get(home), "__spec__", None)
    return f"from {home} import {name}" if importable else None


def _lookup(root: object, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


@functools.cache
def _torch_paths() -> dict[int, str]:
    members = [
        (f"{space}.{name}"[1:], value)
        for space in _TORCH_NAMESPACES
        for name, value in vars(sys.modules[f"torch{space}"]).items()
        if not name.startswith("_")
    ]
    members += [(f"Tensor.{name}", getattr(torch.Tensor, name, None)) for name in dir(torch.Tensor)]
    paths: dict[int, str] = {}
    # An object's own name wins over its aliases. Bound methods are made on access, so their ids mean nothing.
    for path, value in sorted(members, key=lambda pair: pair[0].split(".")[-1] != getattr(pair[1], "__name__", "")):
        home = getattr(value, "__module__", None) or "torch"
        if callable(value) and home.startswith("torch") and _lookup(torch, path) is value:
            paths.setdefault(id(value), path)
    return paths


def is_importable(node: Any, scope: dict[str, Any]) -> bool:
    """Whether a name in an annotation can be had without inlining anything."""
    if node.id not in scope:
        return hasattr(builtins, node.id)
    value = scope[node.id][1]
    return is_installed(value.__name__) if isinstance(value, types.ModuleType) else installed_path(value) is not None


def load_file(file: Path, dotted: str, name: str) -> str:
    """Lines that bind `name` to the module in `file`."""
    parts = dotted.split(".")
    location = file.parent if file.stem == "__init__" else file.with_name(file.name.partition(".")[0])
    if list(location.parts[-len(parts) :]) == parts:
        root = str(location.parents[len(parts) - 1])
        found = f"{name} = importlib.import_module({dotted!r})"
        return f"import importlib\nimport sys\n\nsys.path.insert(0, {root!r})\n{found}"
    loader = "SourceFileLoader" if file.suffix not in (".so", ".pyd") else "ExtensionFileLoader"
    # Dataclasses and Triton look their module up in sys.modules while it loads.
    return (
        "import importlib.machinery\nimport importlib.util\nimport sys\n\n"
        f"sys.path.insert(0, {str(file.resolve().parent)!r})\n"
        f"{name} = importlib.machinery.{loader}({dotted!r}, {str(file)!r})\n"
        f"{name} = importlib.util.module_from_spec(importlib.util.spec_from_loader({dotted!r}, {name}))\n"
        f"sys.modules[{dotted!r}] = {name}\n"
        f"{name}.__loader__.exec_module({name})"
    )


def inline_source(writer: "Capture", value: Any) -> str | None:
    """An expression for a value whose identity does not matter; None for the others."""
    write, kind = writer.expression, type(value)
    if compiled := compilers.compiled_parts(value):
        return _call(writer, torch.compile, compiled[:1], compiled[1])
    if kind is dict:
        return display(dict, [f"{write(key)}: {write(item)}" for key, item in value.items()])
    if kind in (tuple, list, set, frozenset):
        return display(kind, [write(item) for item in value])
    if isinstance(value, enum.Enum):
        return member(write(kind), value.name) if value.name in kind.__members__ else _call(writer, kind, [value.value])
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _call(writer, kind, [], dict(zip(kind._fields, value, strict=True)))
    if kind is functools.partial:
        return _call(writer, kind, [value.func, *value.args], value.keywords)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc" and not isinstance(value.item(), np.generic):
        return _call(writer, kind, [value.item()])
    owner = getattr(value, "__self__", None)
    if inspect.isroutine(value) and not isinstance(owner, types.ModuleType | None):
        if getattr(owner, value.__name__, None) == value:
            return member(write(owner), value.__name__)
        if inspect.ismethod(value):
            return _call(writer, types.MethodType, [value.__func__, owner])
    return None


def define_instance(writer: "Capture", value: Any, name: str | None) -> str:
    """Define a variable that holds a copy of `value`, and return its name."""
    if isinstance(value, torch.Tensor):
        return writer.declare(value, name, _tensor(value, writer.sidecar))
    if isinstance(value, torch.nn.Module):
        return _module(writer, value, name)
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return writer.declare(value, name, f"{tensor_literal(torch.from_numpy(value.copy()), writer.sidecar)}.numpy()")
    if _is_plain_dataclass(value):
        return writer.declare(value, name, _call(writer, type(value), [], vars(value)))
    return _reduced(writer, value, name)


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def member(owner: str, name: str) -> str:
    return f"{owner}.{name}" if _is_identifier(name) else f"getattr({owner}, {name!r})"


def _call(writer: "Capture", function: object, args: Iterable[object], kwargs: dict[str, Any] | None = None) -> str:
    callee, parts = writer.expression(function), [writer.expression(arg) for arg in args]
    for key, value in (kwargs or {}).items():
        parts.append(
            f"{key}={writer.expression(value)}" if _is_identifier(key) else f"**{writer.expression({key: value})}"
        )
    return f"{callee}({', '.join(parts)})"


def _tensor(tensor: torch.Tensor, sidecar: Sidecar) -> str:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not ordinary or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise NotCapturable(f"a {type(tensor).__name__} ({tensor.layout}, {tensor.device}): it is not plain dense data")
    move = "" if tensor.is_cpu else f'.to("{tensor.device}")'
    if tensor.is_contiguous():
        source = tensor_literal(tensor, sidecar) + move
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        storage = tensor_literal(tensor.detach().as_strided((span,), (1,)), sidecar)
        source = f"{storage}{move}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"
    if isinstance(tensor, torch.nn.Parameter):
        return f"torch.nn.Parameter({source}{'' if tensor.requires_grad else ', requires_grad=False'})"
    return f"{source}.requires_grad_()" if tensor.requires_grad else source


def _is_plain_dataclass(value: Any) -> bool:
    """Whether calling the class with its fields is sure to give the same object."""
    if not dataclasses.is_dataclass(value) or hasattr(value, "__post_init__") or not hasattr(value, "__dict__"):
        return False
    generated = getattr(getattr(type(value).__init__, "__code__", None), "co_filename", "") == "<string>"
    return generated and list(inspect.signature(type(value)).parameters) == list(vars(value))


def _reduced(writer: "Capture", value: Any, name: str | None) -> str:
    """Spell out the steps that copy.copy would take."""
    try:
        steps: list[Any] = [*value.__reduce_ex__(4), None, None, None]
        build, args, state, items, pairs = steps[:5]
        is_new = build.__name__ == "__newobj__"
    except Exception as error:
        raise NotCapturable(f"a {type(value).__qualname__} object: its state cannot be read ({error})") from error
    name = writer.declare(value, name, _call(writer, build, args) if not is_new else _new(writer, *args))
    if state is not None and hasattr(value, "__setstate__"):
        writer.statement("{}.__setstate__({})", value, state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            writer.statement("vars({}).update({})", value, dict(attributes))
        for slot, item in slots.items():
            writer.statement("object.__setattr__({}, {}, {})", value, slot, item)
    if items := list(items or ()):
        writer.statement("{}.extend({})", value, items)
    if pairs := dict(pairs or ()):
        writer.statement("{}.update({})", value, pairs)
    return name


def _new(writer: "Capture", cls: type, *args: object) -> str:
    return f"{writer.expression(cls)}.__new__({', '.join(map(writer.expression, (cls, *args)))})"


def _module(writer: "Capture", module: torch.nn.Module, name: str | None) -> str:
    children: list[Any] = list(module._modules.values())
    numbered = list(module._modules) == [str(index) for index in range(len(children))]
    if type(module) is torch.nn.Sequential and numbered:
        blank: torch.nn.Module = torch.nn.Sequential(*children)
        name = writer.declare(module, name, _call(writer, type(module), children))
    elif constructed := _constructed(module):
        blank, args, kwargs = constructed
        name = writer.declare(module, name, _call(writer, type(module), args, kwargs))
    else:
        # The arguments of __init__ are unknown, so it is skipped and its effects are restored.
        blank = torch.nn.Module()
        name = writer.declare(module, name, _new(writer, type(module)))
        writer.statement("torch.nn.Module.__init__({})", module)
    for template, *values in _differences(module, blank):
        writer.statement(template, module, *values)
    return name


def _differences(module: torch.nn.Module, blank: torch.nn.Module) -> Iterator[tuple[Any, ...]]:
    """The statements that turn `blank` into `module`."""
    for key, value in vars(module).items():
        if key in _REGISTRIES or "state_dict" in key or key.startswith("_flat_weight"):
            continue
        if key not in vars(blank) or not _same(value, vars(blank)[key]):
            # Plain assignment would register a module or parameter that was kept out of the registries.
            yield ("vars({})[{}] = {}", key, value) if isinstance(value, torch.nn.Module) else _assignment(key, value)
    for registry, register in (("_parameters", "register_parameter"), ("_modules", "add_module")):
        for key, value in vars(module)[registry].items():
            if vars(blank)[registry].get(key, ...) is not value:
                yield (f"{{}}.{register}({{}}, {{}})", key, value) if value is None else _assignment(key, value)
    for key, value in module._buffers.items():
        if blank._buffers.get(key, ...) is not value:
            option = ", persistent=False" if key in module._non_persistent_buffers_set else ""
            yield f"{{}}.register_buffer({{}}, {{}}{option})", key, value
    if not module.training:
        yield ("{}.training = False",)  # eval() would also switch the children.


def _assignment(key: str, value: object) -> tuple[Any, ...]:
    return (f"{{}}.{key} = {{}}", value) if _is_identifier(key) else ("setattr({}, {}, {})", key, value)


def _same(left: object, right: object) -> bool:
    try:
        return left is right or (isinstance(left, dict) and not left and right == {}) or literal(left) == literal(right)
    except TypeError:
        return False


def _constructed(module: torch.nn.Module) -> tuple[torch.nn.Module, list[Any], dict[str, Any]] | None:
    """A torch.nn constructor call, read off the attributes, with the module that it was seen to build."""
    cls = type(module)
    if not cls.__module__.startswith("torch.nn.modules"):
        return None
    recurrent = isinstance(module, torch.nn.RNNBase)
    parameters = list(inspect.signature(torch.nn.RNNBase if recurrent else cls).parameters.values())
    args, kwargs = [], {}
    for parameter in parameters[1:] if recurrent else parameters:
        value = getattr(module, parameter.name, parameter.default)
        if isinstance(parameter.default, bool) and not isinstance(value, bool):
            value = value is not None
        if value is parameter.empty or isinstance(value, torch.Tensor):
            continue
        if parameter.default is parameter.empty:
            args.append(value)
        elif value != parameter.default and value != (parameter.default,) * len(value if type(value) is tuple else "."):
            kwargs[parameter.name] = value
    try:
        literal((args, kwargs))
        # On the meta device nothing is allocated and no random number is drawn.
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            blank = cls(*args, **kwargs)
    except Exception:
        return None
    same = all(list(vars(blank)[key]) == list(vars(module)[key]) for key in _REGISTRIES[:3])
    return (blank, args, kwargs) if same and blank.extra_repr() == module.extra_repr() else None
