"""Named ways to place a shape in memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

GUARD = 16
"""Poisoned elements after a tensor in a layout with gaps or an offset."""

NAMES = ("contiguous", "transposed", "stepped", "offset", "channels_last", "permuted", "sliced", "expanded", "splat")
OVERLAPPING = ("expanded", "splat")
_GUARDED = ("stepped", "offset", "sliced")


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    offset: int
    extent: int
    """The number of elements in the storage."""


@lru_cache(maxsize=8192)
def geometry(name: str, shape: tuple[int, ...]) -> Geometry:
    order = list(range(len(shape)))
    room = list(shape)
    step, offset = 1, 0
    match name:
        case "transposed":
            order[-2:] = order[-2:][::-1]
        case "permuted":
            order.reverse()
        case "channels_last":
            order.append(order.pop(1))
        case "stepped":
            step = 2
        case "sliced":
            room[-1] += 3
        case "offset":
            offset = 3
        case "expanded":
            room[next(axis for axis, size in enumerate(shape) if size > 1)] = 1
        case "splat":
            room = [1] * len(shape)
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = step if room[axis] >= shape[axis] else 0
        step *= max(room[axis], 1)
    extent = span(shape, strides, offset) + GUARD * (name in _GUARDED)
    # A kernel that takes an expanded tensor for a dense one then reads poison, and not whatever lies beyond it.
    return Geometry(tuple(strides), offset, max(extent, math.prod(shape)))


def span(shape: Sequence[int], strides: Sequence[int], offset: int) -> int:
    """The length of storage that the elements reach."""
    return offset if 0 in shape else offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def applies(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the layout exists for this shape and differs from contiguous."""
    least_rank = {"transposed": 2, "sliced": 2, "permuted": 3, "channels_last": 3, "stepped": 1}.get(name, 0)
    if name in OVERLAPPING:
        return 0 not in shape and any(size > 1 for size in shape)
    return len(shape) >= least_rank


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address."""
    reach = 0
    for stride, size in sorted((s, n) for n, s in zip(shape, strides, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False
