"""Functions that reduce a whole tensor, or some of its axes, to one value."""

import math
from collections.abc import Callable
from typing import Any, Literal, Unpack

import numpy as np
import torch

from opparity._cases.case import ANY, Domain
from opparity._cases.draw import OMIT, Arguments, Draw, between, call
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import FLOATS, INEXACT, INTEGERS, Options, declare, op

Reference = Callable[..., Any]
Dims = Literal["one", "many"]

_ORDERS = (2, 1, 0, 3.5, math.inf, -math.inf, 3, -1, 0.5, 0.0)
_CORRECTIONS = (0, 1, 2, 0.5)


def reduction(
    names: str,
    domain: Domain = ANY,
    keywords: Keywords | None = None,
    *,
    dims: Dims = "many",
    identity: bool = True,
    casts: bool = False,
    **options: Unpack[Options],
) -> None:
    """Declare functions called as `f(x)` or `f(x, dim=..., keepdim=...)`.

    `dims` says whether `dim` may be a tuple, `identity` whether an empty axis can be reduced, and
    `casts` whether there is a `dtype` argument. `keywords` lists the values of other optional arguments.
    """

    def generate(d: Draw) -> Arguments:
        shape, where = _reduced(d, dims, identity)
        more = optional(d, keywords)
        return call(d.tensor(shape, domain), **where, **more, dtype=result_dtype(d) if casts else OMIT)

    declare(names, generate, **options)


def result_dtype(d: Draw) -> Any:
    """A `dtype` argument, or `OMIT`. Never from float to integer, which is undefined out of range."""
    if d.dtype.is_complex:
        return d.maybe(torch.complex128, d.dtype)
    if d.floating:
        return d.maybe(torch.float32, torch.float64, d.dtype)
    return d.maybe(torch.int64, torch.float32, torch.int32, torch.float64)


def _reduced(d: Draw, dims: Dims, identity: bool) -> tuple[tuple[int, ...], dict[str, Any]]:
    """A shape, and the keywords that say which of its axes go."""
    shape = d.shape()
    where: dict[str, Any] = {}
    if d.chance(0.7):
        dim = d.axes(len(shape)) if dims == "many" and d.chance(0.4) else d.axis(len(shape))
        where = {"dim": dim, "keepdim": d.maybe(True, False)}
    return shape if identity else _filled(shape, where.get("dim")), where


def _filled(shape: tuple[int, ...], dim: int | tuple[int, ...] | None) -> tuple[int, ...]:
    """With at least one element along each reduced axis. The others may stay empty."""
    axes = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    reduced = {axis % max(len(shape), 1) for axis in axes}
    return tuple(max(size, 1) if axis in reduced else size for axis, size in enumerate(shape))


def _along(function: Reference) -> Reference:
    """A NumPy reduction under PyTorch's parameter names."""
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim)


def _spread(function: Reference, with_mean: bool = False) -> Reference:
    def reference(x: Any, dim: Any = None, keepdim: bool = False, correction: float = 1) -> Any:
        spread = function(x, axis=dim, keepdims=keepdim, ddof=correction)
        return (spread, np.mean(x, axis=dim, keepdims=keepdim)) if with_mean else spread

    return reference


def _extremum(values: Reference, position: Reference, pairwise: Reference) -> Reference:
    def reference(x: Any, other: Any = None, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return values(x) if other is None else pairwise(x, other)
        return values(x, axis=dim, keepdims=keepdim), position(x, axis=dim, keepdims=keepdim)

    return reference


def _logsumexp(x: Any, dim: Any, keepdim: Any = False) -> Any:
    return np.logaddexp.reduce(x * 1.0, axis=dim, keepdims=keepdim)


def _vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return np.linalg.vector_norm(x, axis=dim, keepdims=keepdim, ord=ord)


def _lower_median(x: Any, axis: int | None, keepdims: bool) -> Any:
    values = np.quantile(x, 0.5, axis=axis, keepdims=keepdims, method="lower")
    return values if axis is None else (values,)


def _quantile(x: Any, q: Any, dim: Any = None, keepdim: bool = False, interpolation: Any = "linear") -> Any:
    if interpolation not in ("linear", "midpoint") and not isinstance(q, float):
        raise NotImplementedError("The rank is rounded in the dtype of q, which may select a neighbour.")
    return np.quantile(x, q, axis=dim, keepdims=keepdim, method=interpolation)


reduction("sum", casts=True, numpy=_along(np.sum))
reduction("nansum", casts=True, numpy=_along(np.nansum))
reduction("mean", casts=True, dtypes=INEXACT, numpy=_along(np.mean))
reduction("nanmean", casts=True, dtypes=INEXACT, numpy=_along(np.nanmean))
reduction("prod", dims="one", casts=True, numpy=_along(np.prod))
reduction("amax", identity=False, numpy=_along(np.max))
reduction("amin", identity=False, numpy=_along(np.min))
reduction("aminmax", dims="one", identity=False, numpy=_along(lambda x, **how: (np.min(x, **how), np.max(x, **how))))
reduction("argmax", dims="one", identity=False, numpy=_along(np.argmax))
reduction("argmin", dims="one", identity=False, numpy=_along(np.argmin))
reduction("all", numpy=_along(np.all))
reduction("any", numpy=_along(np.any))
reduction("var", keywords={"correction": _CORRECTIONS}, numpy=_spread(np.var))
reduction("std", keywords={"correction": _CORRECTIONS}, numpy=_spread(np.std))
reduction("var_mean", keywords={"correction": _CORRECTIONS}, numpy=_spread(np.var, with_mean=True))
reduction("std_mean", keywords={"correction": _CORRECTIONS}, numpy=_spread(np.std, with_mean=True))
reduction("median nanmedian", dims="one", identity=False, numpy=_along(_lower_median))


def _max_or_min(d: Draw) -> Arguments:
    if d.chance(0.15):
        shape = d.shape()
        return call(d.tensor(shape), d.tensor(d.broadcast(shape), dtype=d.other_dtype()))
    shape, where = _reduced(d, "one", identity=False)
    return call(d.tensor(shape), **where)


declare("max", _max_or_min, numpy=_extremum(np.max, np.argmax, np.maximum))
declare("min", _max_or_min, numpy=_extremum(np.min, np.argmin, np.minimum))


def _any_mode(mode: Reference, x: torch.Tensor, **keywords: Any) -> Any:
    """Any of the most frequent values is a mode. What is defined is how often it occurs, and that the index has it."""
    values, indices = mode(x, **keywords)
    dim = keywords.get("dim", -1)
    kept, positions = (t.unsqueeze(dim) if t.ndim < x.ndim else t for t in (values, indices))
    picked = x.gather(dim, positions)
    # Nothing says whether NaNs count as one value.
    unordered = x.isnan().any(dim, keepdim=True)
    count = (x == kept).sum(dim, keepdim=True).masked_fill(unordered, 0)
    # The difference is zero, and so is its gradient if the value's goes to the index.
    apart = torch.where(kept.isfinite() & ~unordered, kept - picked, 0) if x.is_floating_point() else kept ^ picked
    return count.view_as(values), ((kept == picked) | unordered).view_as(indices), apart


@op("mode", defined_part=_any_mode, earlier=(None,))
def _mode(d: Draw) -> Arguments:
    shape = d.shape()
    dim = d.axis(len(shape)) if d.chance(0.6) else OMIT
    return call(d.tensor(_filled(shape, -1 if dim is OMIT else dim)), dim=dim, keepdim=d.maybe(True, False))


@op("count_nonzero", numpy=_along(np.count_nonzero))
def _count_nonzero(d: Draw) -> Arguments:
    shape, where = _reduced(d, "many", identity=True)
    return call(d.tensor(shape), dim=where.get("dim", OMIT))


@op("logsumexp special.logsumexp", numpy=_logsumexp)
def _logsumexp_call(d: Draw) -> Arguments:
    shape = d.shape()
    dim = d.axes(len(shape)) if d.chance(0.35) else d.axis(len(shape))
    return call(d.tensor(shape), dim, keepdim=d.maybe(True, False))


def _wider(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32, torch.float64


def _norm_call(d: Draw, keyword: str) -> Arguments:
    order: Any = d.pick(*_ORDERS) if d.chance(0.7) else OMIT
    has_identity = order is OMIT or 0 <= order < math.inf
    shape, where = _reduced(d, "many", has_identity)
    # A norm refuses a dtype that is narrower than its input's.
    dtype = d.maybe(*(wider.to_complex() if d.dtype.is_complex else wider for wider in _wider(d.dtype)))
    return call(d.tensor(shape), **{keyword: order}, **where, dtype=dtype)


@op("linalg.vector_norm", dtypes=INEXACT, numpy=_vector_norm)
def _vector_norm_call(d: Draw) -> Arguments:
    return _norm_call(d, "ord")


@op("norm", dtypes=INEXACT, numpy=lambda x, p=2, **where: _vector_norm(x, p, **where))
def _norm(d: Draw) -> Arguments:
    return _norm_call(d, "p")


@op("dist", dtypes=INEXACT, numpy=lambda x, y, p=2: _vector_norm(x - y, p))
def _dist(d: Draw) -> Arguments:
    p = d.maybe(*_ORDERS)
    shape = d.shape(least=0 if p is OMIT or 0 <= p < math.inf else 1)
    return call(d.tensor(shape), d.tensor(d.broadcast(shape)), p=p)


@op("quantile nanquantile", dtypes=FLOATS, numpy=_quantile)
def _quantile_call(d: Draw) -> Arguments:
    shape, where = _reduced(d, "one", identity=False)
    q: Any = d.pick(0.5, 0.0, 1.0, 0.25, 0.3, 0.9)
    if d.chance(0.3):
        q = d.tensor(d.shape((1, 0), least=1, most=5), between(0, 1, strict=True))
    interpolation = d.maybe("linear", "lower", "higher", "midpoint", "nearest")
    return call(d.tensor(_filled(shape, None)), q, **where, interpolation=interpolation)


@op("trace", numpy=np.trace)
def _trace(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(2)))


@op("bincount", dtypes=INTEGERS, numpy=np.bincount)
def _bincount(d: Draw) -> Arguments:
    length, bins = d.size(), d.size(1, torch.iinfo(torch.int8).max if d.dtype.itemsize == 1 else 2**15 - 1)
    weights = d.tensor((length,), Domain(grad=False), d.pick(torch.float32, torch.float64))
    return call(d.indices((length,), bins, dtype=d.dtype), weights=d.maybe(weights), minlength=d.maybe(0, 1, 7, 300))


@op("histc", dtypes=FLOATS)
def _histc(d: Draw) -> Arguments:
    low, high = d.pick((OMIT, OMIT), (-2, 2), (0, 1), (-0.5, 3.5), (0, 0))
    # Without bounds the range is taken from the data, and must be finite.
    domain = Domain(grad=False, mild=not high)
    return call(d.tensor(d.shape(), domain), bins=d.maybe(1, 2, 4, 7, 257), min=low, max=high)
