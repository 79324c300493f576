"""Sees PyTorch calls as the user's code makes them, and spells each as a step of a program.

Calls are taken above the dispatcher, so `F.gelu` stays `F.gelu`: a target then meets the same call in a
part of the model as in the whole, whatever it decomposes it into.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import resolve_name

from opparity import _torch_private as private
from opparity._cases.case import Step, Tensor, leaves, substitute
from opparity._cases.given import is_dense
from opparity._cases.layouts import Geometry, span
from opparity._catalog import lookup
from opparity._catalog.op import USER, resolve

Function = Callable[..., Any]
_NUMBERS = (type(None), bool, int, float, complex, str, type(...))
_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_PROPERTIES: dict[str, Callable[[torch.Tensor], Step]] = {
    "T": lambda x: Step("Tensor.permute", (x, tuple(reversed(range(x.ndim))))),
    "mT": lambda x: Step("Tensor.transpose", (x, -2, -1)),
    "mH": lambda x: Step("Tensor.adjoint", (x,)),
    "real": lambda x: Step("real", (x,)),
    "imag": lambda x: Step("imag", (x,)),
    "data": lambda x: Step("Tensor.detach", (x,)),
}
# These move tensors or steer autograd, or leave their result unspecified.
_NO_COMPUTATION = {"tensor", "as_tensor"} | {
    f"Tensor.{name}" for name in ("cpu", "cuda", "requires_grad_", "detach_", "backward", "new", "pin_memory")
}


class _NotData(Exception):
    """An argument, such as a generator or a NumPy array, that a case cannot hold."""


def step_of(function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step | None:
    """The call with its real tensors and without devices. None if it cannot be, or need not be, checked alone."""
    if getattr(function, "__name__", "") == "__get__":
        spell = _PROPERTIES.get(getattr(function.__self__, "__name__", ""))  # type: ignore[attr-defined]
        return spell(args[0]) if spell and is_dense(args[0]) else None
    name = name_of(function)
    if name is None or not computes(name):
        return None
    kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory", "requires_grad")}
    if name == "Tensor.to":
        args = tuple(value for value in args if value is not None and not isinstance(value, torch.device | str))
        if len(args) == 1 and not kwargs.keys() & {"dtype", "memory_format"}:
            return None
    try:
        return Step(name, _as_data(args), _as_data(kwargs))
    except _NotData:
        return None


def computes(name: str) -> bool:
    """Whether a call of this name gives values that could be wrong."""
    return not (name in _NO_COMPUTATION or "empty" in name or name.startswith(("autograd.", "nn.init.")))


@functools.lru_cache(maxsize=4096)
def name_of(function: Function) -> str | None:
    """The path below `torch`. Of several, the catalog's."""
    short = getattr(function, "__name__", "")
    if short == "__getitem__":
        return "getitem"
    official = (resolve_name(function) or "").removeprefix("torch.")
    if private.is_operator(function) or official == str(function):
        return f"ops.{function}"
    own = [name for name in (f"nn.functional.{short}", short, official) if name and _leads_to(name, function)]
    native = lookup.native()
    listed = [name for name in own if name in native and native[name].family != USER]
    return next(iter(listed + own), f"Tensor.{short}" if short and hasattr(torch.Tensor, short) else None)


def _leads_to(name: str, function: Function) -> bool:
    try:
        return resolve(name) is function
    except AttributeError:
        return False


def _as_data(value: Any) -> Any:
    if type(value) in _NUMBERS or isinstance(value, _CONSTANTS) or is_dense(value):
        return value
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_as_data(item) for item in value)
    if type(value) is dict:
        return {key: _as_data(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*(None if end is None else operator.index(end) for end in (value.start, value.stop, value.step)))
    if hasattr(value, "item") and not isinstance(value, torch.Tensor) and getattr(value, "ndim", None) == 0:
        return _as_data(value.item())
    raise _NotData


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Operators such as `torch.max` return named tuples, which `leaves` does not open."""
    return leaves(tuple(value) if isinstance(value, tuple) else value, torch.Tensor)


class Writes:
    """Made before a call. Afterwards, says which of its tensors it wrote to."""

    def __init__(self, step: Step | None, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._versions = [private.version_of(tensor) for tensor in tensors]
        in_place = step and (step.op == "Tensor.__setitem__" or (step.op[-1] == "_" and step.op[-2:] != "__"))
        # A tensor that was made in inference mode does not count its versions.
        self._named = leaves(step.args[:1], torch.Tensor) if step and in_place else []

    def seen(self) -> list[torch.Tensor]:
        pairs = zip(self._tensors, self._versions, strict=True)
        changed = [tensor for tensor, version in pairs if private.version_of(tensor) != version]
        return list({id(tensor): tensor for tensor in (*self._named, *changed)}.values())


def autocast_dtype(tensors: list[torch.Tensor], results: list[torch.Tensor]) -> torch.dtype | None:
    """The dtype to which autocast narrowed the operands, if it did."""
    device = tensors[0].device.type if tensors and results else None
    if device is None or not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return None
    dtype = torch.get_autocast_dtype(device)
    return dtype if results[0].dtype == dtype and any(t.dtype == torch.float32 and t.ndim for t in tensors) else None


def with_tensors(step: Step, change: Callable[[torch.Tensor], Any]) -> Step:
    return Step(step.op, *substitute((step.args, step.kwargs), torch.Tensor, change))


def outline(tensor: torch.Tensor) -> Tensor:
    """The tensor's description without its elements."""
    if not is_dense(tensor):
        return Tensor((), tensor.dtype)
    spec = Tensor(tuple(tensor.shape), tensor.dtype, requires_grad=tensor.requires_grad)
    strides, offset = tensor.stride(), int(tensor.storage_offset())
    geometry = Geometry(strides, offset, span(spec.shape, strides, offset))
    return spec if geometry == spec.geometry else replace(spec, layout="given", given=geometry)
