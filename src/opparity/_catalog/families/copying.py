"""Operators that copy, fill, reorder or repeat elements."""

import math
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.keywords import CHANNELS_LAST
from opparity._catalog.op import declare, op

_WRITTEN = Domain(written=True)


def _memory_format(d: Draw, ndim: int, *others: torch.memory_format) -> torch.memory_format:
    by_rank = [CHANNELS_LAST[ndim]] if ndim in CHANNELS_LAST else []
    return d.maybe(*by_rank, torch.contiguous_format, *others)


def _image_or_other(d: Draw) -> Tensor:
    return d.tensor((*d.shape(4), 2) if d.chance(0.1) else d.shape())


@op("clone", numpy=lambda x, memory_format=None: x)
def _clone(d: Draw) -> Arguments:
    x = _image_or_other(d)
    return call(x, memory_format=_memory_format(d, x.ndim, torch.preserve_format))


@op("Tensor.contiguous", numpy=lambda x, memory_format=None: x)
def _contiguous(d: Draw) -> Arguments:
    x = _image_or_other(d)
    return call(x, memory_format=_memory_format(d, x.ndim))


def _castable(source: torch.dtype, target: torch.dtype) -> Domain:
    """The values whose conversion C++ defines. A float must fit the integer, also once rounded to its own dtype."""
    if not source.is_floating_point or target.is_floating_point or target.is_complex or target == torch.bool:
        return Domain()
    limit = min(2 ** (torch.iinfo(target).bits - 2), torch.finfo(source).max)
    return Domain(-limit * target.is_signed, limit, strict=True, grad=False)


@op("Tensor.copy_")
def _copy(d: Draw) -> Arguments:
    shape, source = d.shape(), d.other_dtype()
    # PyTorch warns that it drops the imaginary part.
    source = source if d.dtype.is_complex else source.to_real()
    src = d.tensor(d.broadcast(shape), _castable(source, d.dtype), source)
    return call(d.tensor(shape, _WRITTEN), src, non_blocking=d.maybe(False))


def _fill_value(d: Draw) -> Any:
    if d.chance(0.25):
        return d.tensor(())
    if d.dtype.is_complex and d.chance(0.6):
        return d.pick(1 + 2j, -0.5j, 0j)
    if d.dtype.is_floating_point and d.chance(0.25):
        return d.pick(-math.inf, math.inf, math.nan, -0.0)
    return d.scalar()


declare("Tensor.fill_", lambda d: call(d.tensor(d.shape(), _WRITTEN), _fill_value(d)))
declare("Tensor.zero_", lambda d: call(d.tensor(d.shape(), _WRITTEN)), numpy=np.zeros_like)


@op("flip", numpy=lambda x, dims: np.flip(x, dims).copy())
def _flip(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, () if d.chance(0.05) else d.axes(x.ndim))


@op("roll", numpy=lambda x, shifts, dims=None: np.roll(x, shifts, dims))
def _roll(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    dims = d.maybe(d.axis(x.ndim), d.axes(x.ndim), (0, 0)) if x.ndim else OMIT
    shifts = tuple(d.pick(1, -1, 2, 0, -5, 100) for _ in (dims if isinstance(dims, tuple) else range(1)))
    return call(x, shifts if isinstance(dims, tuple) else shifts[0], dims=dims)


@op("rot90", numpy=lambda x, k=1, dims=(0, 1): np.rot90(x, k, dims).copy())
def _rot90(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 3, 4)))
    return call(x, k=d.maybe(2, 3, -1, 0, 1, 5), dims=d.maybe((1, 0), (-2, -1), (x.ndim - 1, 0)))


def _repeats(d: Draw, length: int) -> tuple[int, ...]:
    """At most two axes are repeated, which bounds the output."""
    repeats = [1] * length
    for _ in range(min(length, 2)):
        repeats[d.integer(0, length - 1)] = 0 if d.chance(0.05) else d.pick(2, 1, 3)
    return tuple(repeats)


declare("tile", lambda d: call(d.tensor(d.shape()), _repeats(d, d.pick(1, 2, 3, 4, 0))), numpy=np.tile)


@op("Tensor.repeat", numpy=lambda x, *repeats: np.tile(x, np.ravel(repeats).astype(int)))
def _repeat(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    repeats = _repeats(d, x.ndim + d.pick(0, 1, 2))
    return call(x, *repeats) if repeats and d.chance(0.5) else call(x, repeats)
