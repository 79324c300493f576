"""Operators that show a tensor's elements in another arrangement, without copying them where the strides allow."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.families.indexing import resized, two_axes
from opparity._catalog.op import declare, op

_AXES = (1, 2, 3, 4)


def _regrouped(d: Draw, shape: Sequence[int]) -> tuple[int, ...]:
    """Another shape with as many elements, in which one length may be left to be inferred."""
    cut = d.integer(0, len(shape))
    merged = (math.prod(shape[:cut]), math.prod(shape[cut:]))
    new = d.pick((math.prod(shape),), merged, tuple(shape)[::-1], (*shape[:cut], 1, *shape[cut:]), _factored(shape))
    if new and 0 not in new and d.chance(0.4):
        return resized(new, d.axis(len(new)), -1)
    return new


def _factored(shape: Sequence[int]) -> tuple[int, ...]:
    """The last axis split in two."""
    if not shape:
        return ()
    factor = next(factor for factor in (2, 3, 5, 7, 1) if shape[-1] % factor == 0)
    return (*shape[:-1], shape[-1] // factor, factor)


def _permutation(d: Draw, ndim: int) -> tuple[int, ...]:
    axes = list(reversed(range(ndim)))
    return tuple(axes.pop(d.integer(0, len(axes) - 1)) - ndim * d.chance(0.2) for _ in range(ndim))


@op("reshape", numpy=np.reshape)
def _reshape(d: Draw) -> Arguments:
    shape = d.shape()
    return call(d.tensor(shape), _regrouped(d, shape))


@op("Tensor.view")
def _view(d: Draw) -> Arguments:
    shape = d.shape()
    # Splitting an axis is possible at any strides. Merging two is not.
    if d.chance(0.5):
        x, new = d.tensor(shape, Domain(contiguous=True)), _regrouped(d, shape)
    else:
        x, new = d.tensor(shape), d.pick(_factored(shape), (1, *shape), (*shape, 1))
    return call(x, *new) if new and d.chance(0.5) else call(x, new)


@op("flatten")
def _flatten(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    last = max(x.ndim - 1, 0)
    start = d.maybe(d.integer(0, last))
    end = d.integer(start or 0, last)
    return call(x, start_dim=start, end_dim=d.maybe(end, end - last - 1))


@op("unflatten")
def _unflatten(d: Draw) -> Arguments:
    shape, sizes = d.shape(_AXES, most=9), d.shape((2, 1, 3))
    dim = d.axis(len(shape))
    x = d.tensor(resized(shape, dim, math.prod(sizes)))
    return call(x, dim, resized(sizes, d.axis(len(sizes)), -1) if 0 not in sizes and d.chance(0.4) else sizes)


@op("transpose", numpy=np.swapaxes)
def _transpose(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, d.axis(x.ndim), d.axis(x.ndim))


@op("permute", numpy=np.transpose)
def _permute(d: Draw) -> Arguments:
    x = d.tensor(d.shape((1, 2, 3, 4, 0)))
    return call(x, _permutation(d, x.ndim))


@op("movedim", numpy=np.moveaxis)
def _movedim(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    if not (x.ndim and d.chance(0.5)):
        return call(x, d.axis(x.ndim), d.axis(x.ndim))
    moved = d.integer(1, x.ndim)
    return call(x, _permutation(d, x.ndim)[:moved], _permutation(d, x.ndim)[:moved])


@op("squeeze", numpy=lambda x, dim=None: np.squeeze(x, dim))
def _squeeze(d: Draw) -> Arguments:
    x = d.tensor([1 if d.chance(0.4) else size for size in d.shape()])
    return call(x, dim=d.maybe(d.axis(x.ndim), d.axes(x.ndim)))


@op("unsqueeze", numpy=np.expand_dims)
def _unsqueeze(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, d.axis(x.ndim + 1))


def _expandable(d: Draw, shape: Sequence[int]) -> list[int]:
    return [1 if d.chance(0.4) else size for size in shape[d.integer(0, len(shape)) // 2 :]]


@op("broadcast_to", numpy=np.broadcast_to)
def _broadcast_to(d: Draw) -> Arguments:
    shape = d.shape()
    return call(d.tensor(_expandable(d, shape)), shape)


@op("Tensor.expand")
def _expand(d: Draw) -> Arguments:
    x, shape = _broadcast_to(d).args
    if x.ndim and d.chance(0.4):
        shape = resized(shape, -d.integer(1, x.ndim), -1)
    return call(x, *shape) if shape and d.chance(0.5) else call(x, shape)


@op("narrow")
def _narrow(d: Draw) -> Arguments:
    x = d.tensor(d.shape(_AXES))
    dim = d.axis(x.ndim)
    count = x.shape[dim]
    start = d.integer(0, max(count - 1, 0))
    return call(x, dim, start - count * d.chance(0.3), count - start - d.integer(0, count - start))


@op("select", numpy=lambda x, dim, index: np.take(x, index, dim))
def _select(d: Draw) -> Arguments:
    shape = d.shape(_AXES)
    dim = d.axis(len(shape))
    count = max(shape[dim], 1)
    return call(d.tensor(resized(shape, dim, count)), dim, d.integer(0, count - 1) - count * d.chance(0.3))


@op("diagonal", numpy=lambda x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2))
def _diagonal(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 3, 4)))
    return call(x, offset=d.maybe(1, -1, 0, 2, -3, 40), **two_axes(d, x.ndim))


@op("Tensor.unfold")
def _unfold(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    dim = d.axis(x.ndim)
    return call(x, dim, min(d.pick(2, 1, 3, 5, 0), x.shape[dim] if x.ndim else 1), d.pick(1, 2, 3, 7))


def _splittable(d: Draw, most: int = 2**20) -> tuple[tuple[int, ...], int, int]:
    """A shape, an optional axis, and that axis's length."""
    shape = d.shape(_AXES)
    dim = d.maybe(d.axis(len(shape)))
    count = min(shape[dim or 0], most)
    return resized(shape, dim or 0, count), dim, count


def _cuts(d: Draw, count: int) -> list[int]:
    return sorted(d.integer(0, count) for _ in range(d.pick(1, 2, 3)))


@op("split")
def _split(d: Draw) -> Arguments:
    shape, dim, count = _splittable(d)
    if d.chance(0.5):
        return call(d.tensor(shape), np.diff([0, *_cuts(d, count), count]).tolist(), dim=dim)
    return call(d.tensor(shape), d.integer(count // 6 + 1, count + 1), dim=dim)


@op("chunk")
def _chunk(d: Draw) -> Arguments:
    shape, dim, _ = _splittable(d)
    return call(d.tensor(shape), d.pick(2, 1, 3, 4, 7), dim=dim)


@op("unbind", numpy=lambda x, dim=0: tuple(np.moveaxis(x, dim, 0)))
def _unbind(d: Draw) -> Arguments:
    shape, dim, _ = _splittable(d, most=9)
    return call(d.tensor(shape), dim=dim)


@op("tensor_split", numpy=lambda x, sections, dim=0: tuple(np.array_split(x, sections, dim)))
def _tensor_split(d: Draw) -> Arguments:
    shape, dim, count = _splittable(d)
    cuts = _cuts(d, count + 1)
    return call(d.tensor(shape), d.pick(2, 1, 3, 7, cuts, (1, -1), d.constant(cuts)), dim=dim)


def view_chain(x: torch.Tensor, start: int, step: int, copies: int) -> tuple[torch.Tensor, int | torch.SymInt]:
    """Slice, reshape, transpose and expand. Also how far into the storage the result starts, counted from `x`."""
    if hasattr(x, "placements"):
        raise NotImplementedError("each shard has a storage offset of its own")
    rows = x[start::step, 1:]
    view = rows.reshape(rows.shape[0], 1, *rows.shape[1:]).transpose(0, 2)
    view = view.expand(-1, copies, *view.shape[2:])
    return view, view.storage_offset() - x.storage_offset()


def _view_chain(d: Draw) -> Arguments:
    shape = d.shape((2, 3, 4), least=2)
    return call(d.tensor(shape), d.integer(0, shape[0] - 1), d.pick(1, 2, 3), d.pick(2, 1, 3))


declare("view_chain", _view_chain, fn=view_chain)
