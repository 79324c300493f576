"""Ordering, selection by rank, searching and removal of duplicates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import FLOATS, INTEGERS, REAL, declare, op

_ASCENDING = Domain(finite=True, structure="sorted", grad=False)
_INCREASING = Domain(finite=True, structure="increasing", grad=False)
_NO_GRADIENT = Domain(grad=False)


def _stable_order(x: Any, dim: int, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, dim, kind="stable")
    return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, kind="stable"), dim)


def _numpy_sort(x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    order = _stable_order(x, dim, descending)
    values = np.take_along_axis(x, order, dim)
    return (values, order) if stable else (values,)


def _numpy_argsort(x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    if not stable:
        raise NotImplementedError("Tied elements may come in any order.")
    return _stable_order(x, dim, descending)


def _numpy_topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return (np.take(_numpy_sort(x, dim, largest)[0], np.arange(k), dim),)


def _numpy_kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return (np.take(np.sort(x, dim), [k - 1] if keepdim else k - 1, dim),)


def _numpy_searchsorted(sequence: Any, values: Any, right: bool = False, side: Any = None, **more: Any) -> Any:
    if not isinstance(values, np.ndarray):
        raise NotImplementedError("PyTorch rounds a number to the dtype of the sequence.")
    return np.searchsorted(sequence, values, side or ("right" if right else "left"), more.get("sorter"))


def _numpy_unique(x: Any, sorted: bool = True, dim: int | None = None, **returns: Any) -> Any:
    return np.unique(x, axis=dim, **returns)


def _dim(d: Draw, shape: tuple[int, ...]) -> Any:
    return d.axis(len(shape)) if d.chance(0.55) else OMIT


def _length(shape: tuple[int, ...], dim: Any) -> int:
    return shape[-1 if dim is OMIT else dim] if shape else 1


def _sort(d: Draw) -> Arguments:
    shape = d.shape()
    stable = d.pick(True, True, False) if d.chance(0.5) else OMIT
    return call(d.tensor(shape), dim=_dim(d, shape), descending=d.maybe(True, False), stable=stable)


declare("sort", _sort, dtypes=REAL, numpy=_numpy_sort)
declare("argsort", _sort, dtypes=REAL, numpy=_numpy_argsort)


@op("msort", dtypes=REAL, numpy=lambda x: np.sort(x, 0))
def _msort(d: Draw) -> Arguments:
    return call(d.tensor(d.shape()))


def _selection(d: Draw, **keywords: Any) -> Arguments:
    shape = d.shape()
    dim = _dim(d, shape)
    length = _length(shape, dim)
    # Kernels switch algorithm between a small k and a large one.
    k = min(length, d.pick(1, 2, d.integer(0, length), d.integer(0, length), length))
    return call(d.tensor(shape), k, dim=dim, largest=d.maybe(False, True), **keywords)


@op("topk", dtypes=REAL, numpy=_numpy_topk)
def _topk(d: Draw) -> Arguments:
    return _selection(d, sorted=d.maybe(True))


def unsorted_topk(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> Any:
    """An entry of its own, because only the set that it selects is defined."""
    return torch.topk(input, k, dim, largest, sorted=False)


def _as_sets(topk: Callable[..., Any], x: torch.Tensor, k: int, **keywords: Any) -> Any:
    values, indices = topk(x, k, **keywords)
    dim = keywords.get("dim", -1)
    return values.sort(dim).values, x.gather(dim, indices).sort(dim).values


declare("topk.unsorted", _selection, fn=unsorted_topk, defined_part=_as_sets, dtypes=REAL)


@op("kthvalue", dtypes=REAL, numpy=_numpy_kthvalue)
def _kthvalue(d: Draw) -> Arguments:
    shape = d.shape(least=1)
    dim = _dim(d, shape)
    return call(d.tensor(shape), d.integer(1, _length(shape, dim)), dim=dim, keepdim=d.maybe(True, False))


def _sought(d: Draw, shape: tuple[int, ...]) -> Any:
    return d.scalar() if d.chance(0.1) else d.tensor(shape, _NO_GRADIENT, d.other_dtype())


def _shuffled(d: Draw, length: int) -> tuple[Tensor, Tensor]:
    """An unsorted sequence with repeats, and the indices that sort it."""
    values = [index * 7 % 5 for index in range(length)]
    return d.constant(values, d.dtype), d.constant(sorted(range(length), key=values.__getitem__))


@op("searchsorted", dtypes=(*FLOATS, *INTEGERS), numpy=_numpy_searchsorted)
def _searchsorted(d: Draw) -> Arguments:
    side = {"side": d.maybe("right", "left")} if d.chance(0.5) else {"right": d.maybe(True, False)}
    options = {"out_int32": d.maybe(True, False), **side}
    if d.chance(0.15):
        sequence, sorter = _shuffled(d, d.size(1, 257))
        return call(sequence, _sought(d, d.shape()), sorter=sorter, **options)
    batch = d.shape((0, 1, 2))
    values = d.tensor((*batch, d.size()), _NO_GRADIENT) if batch else _sought(d, d.shape())
    return call(d.tensor((*batch, d.size()), _ASCENDING), values, **options)


@op("bucketize", dtypes=(*FLOATS, *INTEGERS), numpy=lambda x, edges, **how: _numpy_searchsorted(edges, x, **how))
def _bucketize(d: Draw) -> Arguments:
    """The manual leaves the result undefined if a boundary repeats, so the dtype limits how many there are."""
    most = {1: 256, 2: 60_000}.get(d.dtype.itemsize, 2**31)
    values, boundaries = _sought(d, d.shape()), d.tensor((d.size(most=most),), _INCREASING)
    return call(values, boundaries, out_int32=d.maybe(True, False), right=d.maybe(True, False))


def _returns(d: Draw) -> dict[str, Any]:
    return {name: d.pick(True, True, False) if d.chance(0.5) else OMIT for name in ("return_inverse", "return_counts")}


def _slicing_dim(d: Draw, shape: tuple[int, ...]) -> Any:
    """With a `dim`, PyTorch refuses most empty tensors, and makes one call for each slice."""
    return d.axis(len(shape)) if shape and all(shape) and max(shape) < 8192 and d.chance(0.35) else OMIT


@op("unique", dtypes=REAL, numpy=_numpy_unique)
def _unique(d: Draw) -> Arguments:
    shape, returns = d.shape(), _returns(d)
    dim = _slicing_dim(d, shape)
    # Nothing says whether NaNs count as one value, as in NumPy, nor in which order they come.
    return call(d.tensor(shape, Domain(finite=True, grad=False)), sorted=d.maybe(True), **returns, dim=dim)


@op("unique_consecutive", dtypes=REAL)
def _unique_consecutive(d: Draw) -> Arguments:
    shape = d.shape()
    dim = _slicing_dim(d, shape)
    return call(d.tensor(shape, _NO_GRADIENT), **_returns(d), dim=dim)
