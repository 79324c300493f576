"""FLOPs per element of the input, unless said otherwise."""

import math
from typing import Any

from opparity._profile.arguments import Tensor, itemsize
from opparity._profile.costs.model import INDEX, UNKNOWN, Count, broadcast, declare, length, like, model, read
from opparity._profile.costs.pointwise import elementwise


def _kept(x: Tensor, dims: Any) -> int:
    """Elements of the result. No axes means all."""
    axes = (dims,) if isinstance(dims, int) else dims
    if not axes or not x.shape:
        return 1
    gone = {axis % len(x.shape) for axis in axes}
    return math.prod(n for axis, n in enumerate(x.shape) if axis not in gone)


def _reduction(flops: int, names: str, values: int = 1, other: int = 0, dim: int = 0) -> None:
    """Each result is `values` elements of the input's dtype, and `other` bytes. `dim` is its place after the input."""

    def count(x: Tensor, *rest: Any) -> Count:
        # The overloads that take axes are those with a `keepdim` after them.
        kept = _kept(x, rest[dim] if len(rest) > dim + 1 else None)
        return flops * x.numel, read(x) + kept * (values * x.itemsize + other)

    declare(names, count, f"{flops} per element.")


_reduction(1, "mean amax amin")
_reduction(1, "any all", values=0, other=1)
_reduction(1, "argmax argmin", values=0, other=INDEX)
_reduction(2, "aminmax", values=2)
_reduction(2, "linalg_vector_norm norm", dim=1)
_reduction(4, "var std logsumexp")
_reduction(4, "var_mean std_mean", values=2)


def _accumulator(x: Tensor, dtype: Any) -> float:
    """The item size of a sum. Integers widen to int64."""
    if isinstance(dtype, int | str):
        return itemsize(dtype)
    return INDEX if (x.dtype or "").startswith(("int", "uint", "bool")) else x.itemsize


@model("sum nansum prod")
def total(x: Tensor, *rest: Any) -> Count:
    """1 per element."""
    dims, dtype = (rest[0], rest[2]) if len(rest) > 2 else (None, rest[0])
    return x.numel, read(x) + _kept(x, dims) * _accumulator(x, dtype)


@model("trace")
def trace(x: Tensor, *_: Any) -> Count:
    """1 per element of the diagonal."""
    return min(x.shape), min(x.shape) * x.itemsize + _accumulator(x, None)


@model("dist")
def distance(a: Tensor, b: Tensor, *_: Any) -> Count:
    """3 per element."""
    return 3 * math.prod(broadcast(a.shape, b.shape)), read(a, b) + a.itemsize


@model("searchsorted")
def search(boundaries: Tensor, x: Tensor, narrow: bool, *_: Any) -> Count:
    """⌈log₂(n + 1)⌉ comparisons per value, for n boundaries."""
    values = x.numel if isinstance(x, Tensor) else 1
    return values * boundaries.shape[-1].bit_length(), read(boundaries, x) + values * (4 if narrow else INDEX)


declare("bucketize", lambda x, boundaries, *rest: search(boundaries, x, *rest), search.__doc__ or "")


@model("max min")
def extreme(x: Tensor, *rest: Any) -> Count:
    """1 per element."""
    if rest and isinstance(rest[0], Tensor):
        return elementwise(1, (x, rest[0]))
    return x.numel, read(x) + (_kept(x, rest[0]) * (x.itemsize + INDEX) if rest else x.itemsize)


@model("count_nonzero")
def count_nonzero(x: Tensor, dims: Any, *_: Any) -> Count:
    """1 per element."""
    return x.numel, read(x) + _kept(x, dims) * INDEX


@model("equal")
def equal(a: Tensor, b: Tensor) -> Count:
    """1 per element."""
    return a.numel, read(a, b)


@model("cumsum cumprod")
def scan(x: Tensor, _dim: int, dtype: Any, *_: Any) -> Count:
    """1 per element."""
    return x.numel, read(x) + x.numel * _accumulator(x, dtype)


@model("cummax cummin")
def running_extreme(x: Tensor, *_: Any) -> Count:
    """1 per element."""
    return x.numel, read(x) + like(x) + x.numel * INDEX


@model("logcumsumexp")
def log_scan(x: Tensor, *_: Any) -> Count:
    """5 per element."""
    return 5 * x.numel, read(x) + like(x)


@model("sort")
def sort(x: Tensor, *rest: Any) -> Count:
    """⌈log₂ n⌉ comparisons per element, for an axis of n."""
    dim = next(value for value in rest if type(value) is int)
    return x.numel * max(length(x, dim) - 1, 0).bit_length(), read(x) + like(x) + x.numel * INDEX


@model("topk")
def topk(x: Tensor, k: int, dim: int, *_: Any) -> Count:
    """⌈log₂(k + 1)⌉ comparisons per element."""
    return x.numel * k.bit_length(), read(x) + _kept(x, dim) * k * (x.itemsize + INDEX)


@model("nonzero")
def nonzero(x: Tensor, *_: Any) -> Count:
    """1 per element. The bytes depend on the values, and are null."""
    return x.numel, UNKNOWN


@model("_pdist_forward")
def pdist(x: Tensor, *_: Any) -> Count:
    """3 per pair of rows and feature."""
    pairs = math.comb(x.shape[0], 2)
    return 3 * pairs * x.shape[1], read(x) + pairs * x.itemsize


@model("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, *rest: Any) -> Count:
    """5 per pair of rows and feature."""
    return 5 * grad.numel * x.shape[1], read(grad, x, rest) + like(x)


@model("_cdist_forward _euclidean_dist")
def cdist(a: Tensor, b: Tensor, *_: Any) -> Count:
    """3 per pair of rows and feature."""
    pairs = math.prod(broadcast(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-2]
    return 3 * pairs * a.shape[-1], read(a, b) + pairs * a.itemsize


@model("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, *rest: Any) -> Count:
    """4 per pair of rows and feature."""
    return 4 * grad.numel * a.shape[-1], read(grad, a, rest) + like(a)
