"""A live call's arguments as plain data. Only metadata is read, so a device never has to be waited for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opparity import _torch_private as private
from opparity._profile.arguments import IRREGULAR, Arguments, Tensor

_PLAIN = {int, float, bool, str, type(None)}


class Operator(NamedTuple):
    name: str
    names: tuple[str, ...] | None = None
    """Of the arguments, `out=` included, as in a trace. None for a higher-order operator, which has no schema."""
    defaults: Arguments = ()
    composite: bool = False


@functools.cache
def operator(op: Any) -> Operator:
    if not private.is_operator(op):
        return Operator(f"higher_order::{op.name()}")
    parameters = private.parameters(op)
    defaults = tuple(describe(parameter.default) for parameter in parameters)
    return Operator(private.op_name(op), tuple(p.name for p in parameters), defaults, private.is_composite(op))


def arguments(facts: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
    if facts.names is None:
        return None
    given, rest = tuple(map(describe, args)), facts.defaults[len(args) :]
    if not kwargs:
        return given + rest
    named = zip(facts.names[len(args) :], rest, strict=True)
    return given + tuple(describe(kwargs[name]) if name in kwargs else default for name, default in named)


def describe(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        # A lazy parameter raises on `shape`.
        return _tensor(value.size(), value.stride(), value.dtype) if is_regular(value) else IRREGULAR
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format | complex):
        return str(value).removeprefix("torch.")
    return f"<{type(value).__name__}>"


def is_regular(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def takes_gradient(args: Sequence[Any]) -> bool:
    for value in args:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                return True
        elif type(value) is list and takes_gradient(value):
            return True
    return False


@functools.lru_cache(maxsize=1 << 14)
def _tensor(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return Tensor(tuple(shape), strides, str(dtype).removeprefix("torch."))
