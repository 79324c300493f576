"""Declaring a cost model, and the arithmetic that the families share.

A model takes an ATen operator's arguments in schema order and returns (FLOPs, bytes). It sees no outputs, since
traces have none. Its docstring is its formula: docs/costs.md is generated from them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from opparity._profile.arguments import Tensor, tensors

Count = tuple[float, float]
Formula = Callable[..., Count]
Declared = TypeVar("Declared", bound=Formula)

INDEX = 8
"""Bytes of an int64."""
UNKNOWN = math.nan


class Model(NamedTuple):
    formula: Formula
    text: str


MODELS: dict[str, Model] = {}


def declare(names: str, count: Formula, text: str) -> None:
    """`names` are without `aten::`. A `#` stands for 1, 2 and 3. In-place forms follow unless they are declared."""
    for pattern in names.split():
        for name in dict.fromkeys(pattern.replace("#", rank) for rank in "123"):
            if name in MODELS:
                raise ValueError(f"{name} has two cost models")
            MODELS[name] = Model(count, text)


def model(names: str) -> Callable[[Declared], Declared]:
    def register(count: Declared) -> Declared:
        declare(names, count, " ".join((count.__doc__ or "").split()))
        return count

    return register


def read(*values: Any) -> float:
    """The bytes of every tensor among the values."""
    return sum(tensor.stored for tensor in tensors(values))


def like(*values: Any) -> float:
    """The bytes of fresh tensors with these shapes and dtypes."""
    return sum(tensor.numel * tensor.itemsize for tensor in tensors(values))


def wanted(mask: Sequence[bool], *inputs: Any) -> float:
    """The bytes of the gradients that an output mask asks for."""
    return like(*itertools.compress(inputs, mask))


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([0 if 0 in lengths else max(lengths) for lengths in axes]))


def per_axis(value: Sequence[int], rank: int) -> tuple[int, ...]:
    """A list of one stands for every axis."""
    return tuple(value) * rank if len(value) == 1 else tuple(value)


def length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.shape else 1


def positions(
    lengths: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> int:
    """How many places a sliding window takes."""
    settings = (per_axis(value, len(lengths)) for value in (kernel, stride or kernel, padding, dilation))
    total = 1
    for extent, width, step, pad, gap in zip(lengths, *settings, strict=True):
        steps = (extent + 2 * pad - gap * (width - 1) - 1 + (step - 1 if ceil_mode else 0)) // step
        total *= steps + (not ceil_mode or steps * step < extent + pad)
    return total
