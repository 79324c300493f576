"""Running totals and differences along one axis."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.families.reduction import result_dtype
from opparity._catalog.op import FLOATS, INEXACT, Options, declare, op

Reference = Callable[..., Any]


def scan(names: str, *, casts: bool = False, **options: Unpack[Options]) -> None:
    """Declare functions called as `f(x, dim)`. `casts` says whether there is a `dtype` argument."""

    def generate(d: Draw) -> Arguments:
        shape = d.shape()
        return call(d.tensor(shape), d.axis(len(shape)), dtype=result_dtype(d) if casts else OMIT)

    declare(names, generate, **options)


def _running_extremum(pairwise: np.ufunc) -> Reference:
    """The values, and the latest position at which each was seen."""

    def reference(x: Any, dim: int) -> Any:
        values = pairwise.accumulate(x, dim)
        return values, np.maximum.accumulate(np.where(x == values, np.indices(x.shape)[dim], 0), dim)

    return reference


def _cumulative_trapezoid(y: Any, x: Any = None, dx: float = 1, dim: int = -1) -> Any:
    from scipy import integrate

    # Both libraries add neighbouring integers in their own dtype.
    return integrate.cumulative_trapezoid(y, x, dx, dim)


def _slopes(x: Any, spacing: float = 1, dim: Any = None, edge_order: Any = 1) -> tuple[Any, ...]:
    slopes = np.gradient(x, spacing, axis=dim, edge_order=edge_order)
    return slopes if isinstance(slopes, tuple) else (slopes,)


scan("cumsum", casts=True, numpy=lambda x, dim: np.cumsum(x, dim))
scan("cumprod", casts=True, numpy=lambda x, dim: np.cumprod(x, dim))
scan("cummax", numpy=_running_extremum(np.maximum))
scan("cummin", numpy=_running_extremum(np.minimum))
scan("logcumsumexp", dtypes=INEXACT, numpy=np.logaddexp.accumulate)


@op("diff", numpy=lambda x, n=1, dim=-1, **ends: np.diff(x, n, dim, **ends))
def _diff(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3, 4))
    dim = d.axis(len(shape)) if d.chance(0.5) else OMIT

    def end() -> Any:
        sizes = list(shape)
        sizes[-1 if dim is OMIT else dim] = d.integer(1, 3)
        return d.maybe(d.tensor(sizes))

    return call(d.tensor(shape), n=d.maybe(1, 2, 0, 3), dim=dim, prepend=end(), append=end())


def _samples(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3), least=1)
    dim = d.axis(len(shape)) if d.chance(0.5) else OMIT
    if not d.chance(0.4):
        return call(d.tensor(shape), dx=d.maybe(2, 0.5, -0.1, 0), dim=dim)
    return call(d.tensor(shape), x=d.tensor(d.pick((shape[-1 if dim is OMIT else dim],), shape)), dim=dim)


declare(
    "trapezoid",
    _samples,
    numpy=lambda y, x=None, dx=1, dim=-1: np.trapezoid(y + 0.0, x if x is None else x + 0.0, dx, dim),
)
declare("cumulative_trapezoid", _samples, numpy=_cumulative_trapezoid)


@op("gradient", dtypes=FLOATS, numpy=_slopes)
def _gradient(d: Draw) -> Arguments:
    edge_order = d.maybe(1, 2)
    shape = d.shape((1, 2, 3), least=(edge_order or 1) + 1)
    dim = d.maybe(d.axis(len(shape)), d.axes(len(shape)))
    return call(d.tensor(shape), spacing=d.maybe(2, 0.5, 0.1), dim=dim, edge_order=edge_order)
