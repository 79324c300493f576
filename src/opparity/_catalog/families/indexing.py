"""Reading and writing elements by index, mask or diagonal.

Which write wins at a repeated index is undefined, so indices repeat only where they accumulate or write one value.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Case, Domain, Tensor, leaves, substitute
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import declare, op

Shape = tuple[int, ...]
_AXES = (1, 2, 3, 4)
_OFFSETS = (1, -1, 0, 2, -3, 40, -40)


def resized(shape: Sequence[int], dim: int, length: int) -> Shape:
    """The shape with another length along one axis."""
    return tuple(length if axis == dim % len(shape) else size for axis, size in enumerate(shape))


def _along(d: Draw) -> tuple[Shape, int, int]:
    """A shape, one of its axes, and that axis's length."""
    shape = d.shape()
    dim = d.axis(len(shape))
    return shape, dim, shape[dim] if shape else 1


def _picks(d: Draw, count: int) -> int:
    """How many indices to draw. There are none into an empty axis."""
    return d.size() * (count > 0)


def _most_of(d: Draw, count: int) -> int:
    return count - d.integer(0, max(count - 1, 0))


def _index_dtype(d: Draw) -> torch.dtype:
    return torch.int32 if d.chance(0.2) else torch.int64


def _signed(d: Draw, shape: Shape, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """Indices that may also count from the end."""
    return d.tensor(shape, Domain(-count * d.chance(0.5), count - 1, strict=True), dtype)


def _distinct(d: Draw, length: int, count: int, *, from_end: bool = False) -> Tensor:
    low = -count * from_end
    return d.tensor((length,), Domain(low, low + count - 1, strict=True, structure="unique"), torch.int64)


def _distinct_along(d: Draw, shape: Shape, dim: int, count: int) -> Tensor:
    if not shape:
        return d.constant(0)
    generator = torch.Generator().manual_seed(d.integer(0, 999))
    order = torch.rand(resized(shape, dim, count), generator=generator, device="cpu").argsort(dim=dim, stable=True)
    return d.constant(order.narrow(dim, 0, shape[dim]))


def _within(d: Draw, shape: Shape, dim: int, length: int) -> Shape:
    """The shape of a gather or scatter index, whose other axes may be shorter than the tensor's."""
    return resized([_most_of(d, size) for size in shape] if d.chance(0.3) else shape, dim, length)


def _filler(d: Draw) -> Any:
    """A number or a 0-d tensor."""
    if d.chance(0.3):
        return d.tensor(())
    return -math.inf if d.dtype.is_floating_point and d.chance(0.25) else d.scalar()


def _mask(d: Draw, shape: Shape) -> Tensor:
    return d.tensor(d.broadcast(shape), dtype=torch.bool)


@op("index_select", numpy=lambda x, dim, index: np.take(x, index, dim) if x.ndim else x)
def _index_select(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    length = _picks(d, count) if shape else 1
    index_shape = () if length == 1 and d.chance(0.3) else (length,)
    return call(d.tensor(shape), dim, d.indices(index_shape, count, dtype=_index_dtype(d)))


@op("gather", numpy=lambda x, dim, index: np.take_along_axis(x, index, dim))
def _gather(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    index = d.indices(_within(d, shape, dim, _picks(d, count)), count, dtype=_index_dtype(d))
    return call(d.tensor(shape), dim, index)


@op("take", numpy=np.take)
def _take(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, _signed(d, d.shape((1, 2, 0)) if x.numel else (0,), x.numel))


@op("take_along_dim", numpy=lambda x, indices, dim=None: np.take_along_axis(x, indices, dim))
def _take_along_dim(d: Draw) -> Arguments:
    x = d.tensor(d.shape(_AXES))
    if d.chance(0.2):
        return call(x, d.indices((_picks(d, x.numel),), x.numel))
    dim = d.axis(x.ndim)
    others = [1 if d.chance(0.15) else size for size in x.shape]
    return call(x, d.indices(resized(others, dim, _picks(d, x.shape[dim])), x.shape[dim]), dim=dim)


def _source(d: Draw, shape: Shape) -> Tensor:
    """What a scatter writes. It may be larger than the index, but then PyTorch offers no gradient for it."""
    if d.chance(0.15):
        return d.tensor([size + 1 for size in shape], Domain(grad=False))
    return d.tensor(shape)


@op("scatter")
def _scatter(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    if d.chance(0.3):
        index = d.indices(_within(d, shape, dim, _picks(d, count)), count)
        return call(d.tensor(shape), dim, index, d.scalar(), reduce=d.maybe("add", "multiply"))
    index = _distinct_along(d, _within(d, shape, dim, _most_of(d, count)), dim, count)
    return call(d.tensor(shape), dim, index, _source(d, index.shape))


@op("scatter_add")
def _scatter_add(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    index = d.indices(_within(d, shape, dim, _picks(d, count)), count, dtype=_index_dtype(d))
    return call(d.tensor(shape), dim, index, _source(d, index.shape))


@op("scatter_reduce")
def _scatter_reduce(d: Draw) -> Arguments:
    reduce = d.pick("sum", "amax", "amin", "mean", "prod")
    return call(*_scatter_add(d).args, reduce, include_self=d.maybe(False, True))


def _slices(d: Draw) -> tuple[Tensor, int, Tensor, Tensor]:
    """A tensor, an axis, indices with repeats, and a slice for each."""
    shape, dim, count = _along(d)
    length = _picks(d, count) if shape else 1
    index = d.indices((length,), count, dtype=_index_dtype(d))
    return d.tensor(shape), dim, index, d.tensor(resized(shape, dim, length))


declare("index_add", lambda d: call(*_slices(d), alpha=d.maybe(d.scalar())))
declare(
    "index_reduce",
    lambda d: call(*_slices(d), d.pick("amax", "amin", "mean", "prod"), include_self=d.maybe(False, True)),
)


@op("index_copy")
def _index_copy(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    length = _most_of(d, count)
    return call(d.tensor(shape), dim, _distinct(d, length, count), d.tensor(resized(shape, dim, length)))


@op("index_fill")
def _index_fill(d: Draw) -> Arguments:
    shape, dim, count = _along(d)
    return call(d.tensor(shape), dim, _signed(d, (_picks(d, count),), count), _filler(d))


@op("index_put")
def _index_put(d: Draw) -> Arguments:
    x, accumulate = d.tensor(d.shape(_AXES)), d.maybe(True, False)
    indexed = x.shape[: d.integer(1, x.ndim)]
    if d.chance(0.15):
        return call(x, (d.tensor(indexed, dtype=torch.bool),), d.tensor(()), accumulate=accumulate)
    indices = _index_tensors(d, indexed, distinct=not accumulate)
    values = d.tensor(d.broadcast(indices[0].shape + x.shape[len(indexed) :]))
    return call(x, tuple(indices), values, accumulate=accumulate)


def _index_tensors(d: Draw, counts: Shape, *, distinct: bool) -> list[Tensor]:
    """One for each of these axes. They broadcast to the shape of the first."""
    if 0 in counts:
        return [d.indices((0,), count) for count in counts]
    if distinct:
        first = _distinct(d, _most_of(d, counts[0]), counts[0], from_end=d.chance(0.2))
    else:
        first = _signed(d, (d.size(), 2) if d.chance(0.2) else (d.size(),), counts[0], _index_dtype(d))
    return [first, *(_signed(d, d.broadcast(first.shape), count) for count in counts[1:])]


@op("masked_fill", numpy=lambda x, mask, value: np.where(mask, value, x))
def _masked_fill(d: Draw) -> Arguments:
    shape = d.shape()
    return call(d.tensor(shape), _mask(d, shape), _filler(d))


@op("masked_select", numpy=lambda x, mask: np.extract(*np.broadcast_arrays(mask, x)))
def _masked_select(d: Draw) -> Arguments:
    shape = d.shape()
    return call(d.tensor(d.broadcast(shape) if d.chance(0.2) else shape), _mask(d, shape))


@op("masked_scatter")
def _masked_scatter(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, _mask(d, x.shape), d.tensor(d.pick(x.shape, (x.numel,), (x.numel + 3,), x.shape[::-1])))


declare(
    "nonzero",
    lambda d: call(d.tensor(d.shape()), as_tuple=d.maybe(True, False)),
    numpy=lambda x, as_tuple=False: np.nonzero(x) if as_tuple else np.argwhere(x),
)


def _basic_index(d: Draw, count: int) -> Any:
    if count and d.chance(0.25):
        return d.integer(0, count - 1) - count * d.chance(0.4)
    return d.pick(
        slice(None), slice(1, None), slice(None, -1), slice(None, None, 2), slice(1, count + 5, 3), slice(-2, None)
    )


def _key(d: Draw, shape: Shape, *, distinct: bool) -> Any:
    """What goes between the brackets: slices and integers, with index tensors or one mask among them."""
    kind = d.pick("basic", "indices", "mask") if shape else "basic"
    parts = [_basic_index(d, count) for count in shape]
    if kind == "indices":
        axes = [axis % len(shape) for axis in d.axes(len(shape))]
        tensors = _index_tensors(d, tuple(shape[axis] for axis in axes), distinct=distinct)
        parts = [tensors[axes.index(axis)] if axis in axes else part for axis, part in enumerate(parts)]
    elif kind == "mask":
        start = d.integer(0, len(shape) - 1)
        stop = d.integer(start + 1, len(shape))
        parts[start:stop] = [d.tensor(shape[start:stop], dtype=torch.bool)]
    if d.chance(0.25):
        parts.insert(d.integer(0, len(parts)), None)
    if parts and not isinstance(parts[-1], Tensor) and d.chance(0.3):
        parts.pop()
    elif parts and not isinstance(parts[0], Tensor) and d.chance(0.3):
        parts[0] = ...
    return parts[0] if len(parts) == 1 else tuple(parts)


def _numpy_getitem(x: np.ndarray, key: Any) -> np.ndarray:
    if leaves(key, int) and leaves(key, np.ndarray):
        raise NotImplementedError("NumPy broadcasts an integer with the index arrays, which can move their axis.")
    return x[key]


@op("Tensor.__getitem__", numpy=_numpy_getitem)
def _getitem(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    return call(x, _key(d, x.shape, distinct=False))


def after_assignment(assign: Callable[..., None], x: torch.Tensor, key: Any, value: Any) -> torch.Tensor:
    assign(x, key, value)
    return x


def _selected_shape(shape: Shape, key: Any) -> Shape:
    zeros = substitute(key, Tensor, lambda index: torch.zeros(index.shape, dtype=index.dtype, device="cpu"))
    return tuple(torch.empty(shape, dtype=torch.bool, device="cpu")[zeros].shape)


@op("Tensor.__setitem__", defined_part=after_assignment)
def _setitem(d: Draw) -> Arguments:
    x = d.tensor(d.shape(), Domain(written=True))
    key = _key(d, x.shape, distinct=True)
    if any(index.dtype == torch.bool for index in leaves(key, Tensor)) or d.chance(0.25):
        return call(x, key, _filler(d))
    return call(x, key, d.tensor(d.broadcast(_selected_shape(x.shape, key))))


def _triangle(d: Draw) -> Arguments:
    return call(d.tensor(d.shape((2, 3, 4))), diagonal=d.maybe(*_OFFSETS))


def _overruns(case: Case) -> bool:
    """Given a batch, the kernel takes `out` for contiguous and writes past its end."""
    return case.form == "out" and case.out_layout != "contiguous" and case.tensors["x"].ndim > 2


declare("triu", _triangle, fatal=_overruns, numpy=lambda x, diagonal=0: np.triu(x, diagonal))
declare("tril", _triangle, fatal=_overruns, numpy=lambda x, diagonal=0: np.tril(x, diagonal))


@op("diag", numpy=lambda x, diagonal=0: np.diag(x, diagonal))
def _diag(d: Draw) -> Arguments:
    shape = d.shape(2) if d.chance(0.5) else d.shape(1, most=257)
    return call(d.tensor(shape), diagonal=d.maybe(*_OFFSETS))


def two_axes(d: Draw, ndim: int) -> dict[str, int]:
    """The keywords that choose the plane of a diagonal, or none."""
    if not d.chance(0.5):
        return {}
    first = d.integer(0, ndim - 1)
    second = (first + d.integer(1, ndim - 1)) % ndim
    return {"dim1": first, "dim2": second - ndim * d.chance(0.4)}


@op("diag_embed")
def _diag_embed(d: Draw) -> Arguments:
    shape = (*d.shape((0, 1, 2), most=9), d.size(most=65))
    return call(d.tensor(shape), offset=d.maybe(*_OFFSETS[:5]), **two_axes(d, len(shape) + 1))


@op("diagonal_scatter")
def _diagonal_scatter(d: Draw) -> Arguments:
    x, offset = d.tensor(d.shape((2, 3, 4))), d.maybe(*_OFFSETS)
    plane = two_axes(d, x.ndim)
    diagonal = torch.empty((), device="cpu").expand(x.shape).diagonal(offset or 0, **plane)
    return call(x, d.tensor(diagonal.shape), offset=offset, **plane)


@op("select_scatter")
def _select_scatter(d: Draw) -> Arguments:
    shape = d.shape(_AXES, least=1)
    dim = d.axis(len(shape))
    index = d.integer(0, shape[dim] - 1) - shape[dim] * d.chance(0.3)
    rest = [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
    return call(d.tensor(shape), d.tensor(rest), dim, index)


@op("slice_scatter")
def _slice_scatter(d: Draw) -> Arguments:
    shape = d.shape(_AXES)
    dim = d.maybe(d.axis(len(shape)))
    count = shape[dim or 0]
    start, end, step = d.maybe(1, 0, -2, count // 2), d.maybe(-1, count, count + 5, 2), d.maybe(2, 1, 3)
    length = len(range(count)[start or 0 : end or count : step or 1])
    return call(d.tensor(shape), d.tensor(resized(shape, dim or 0, length)), dim=dim, start=start, end=end, step=step)


@op("repeat_interleave", numpy=lambda x, repeats, dim=None, output_size=None: np.repeat(x, repeats, dim))
def _repeat_interleave(d: Draw) -> Arguments:
    x = d.tensor(d.shape())
    axis = {"dim": d.axis(x.ndim)} if x.ndim and d.chance(0.6) else {}
    count = x.shape[axis["dim"]] if axis else x.numel
    if d.chance(0.5):
        return call(x, d.indices(d.broadcast((count,)), 4, dtype=_index_dtype(d)), **axis)
    repeats = d.pick(2, 1, 3, 0)
    return call(x, repeats, **axis, output_size=d.maybe(count * repeats))
