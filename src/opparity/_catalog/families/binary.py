"""Pointwise functions of two or three operands that broadcast."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
import torch

from opparity._cases.case import ANY, Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, at_least, between, call
from opparity._catalog.families.unary import scipy_special
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import FLOATS, INEXACT, INTEGERS, REAL, Options, declare, op

Scalars = Literal["neither", "right", "either"]
"""On which side an operator takes a Python number."""


def binary(
    names: str,
    left: Domain = ANY,
    right: Domain = ANY,
    scalars: Scalars = "neither",
    mixed: bool = True,
    keywords: Keywords | None = None,
    **options: Unpack[Options],
) -> None:
    """Declare pointwise functions of two operands. `mixed` says whether their dtypes may differ."""

    def generate(d: Draw) -> Arguments:
        return call(*operands(d, left, right, scalars, mixed), **optional(d, keywords))

    declare(names, generate, **options)


def operands(
    d: Draw, left: Domain = ANY, right: Domain = ANY, scalars: Scalars = "neither", mixed: bool = True
) -> tuple[Any, Any]:
    """Two tensors that broadcast, one tensor twice, or a tensor and a Python number."""
    first, second = shapes(d, 2)
    if scalars != "neither" and d.chance(0.25):
        if scalars == "either" and d.chance(0.35):
            return _number(d, left), d.tensor(first, right)
        return d.tensor(first, left), _number(d, right)
    if ANY in (left, right) and d.chance(0.06):
        return d.twice(d.tensor(first, right if left == ANY else left))
    return d.tensor(first, left), d.tensor(second, right, d.other_dtype() if mixed else None)


def shapes(d: Draw, count: int) -> list[tuple[int, ...]]:
    """Shapes that broadcast together. The first is usually the result's, which the in-place form needs."""
    shape = d.shape()
    others = [d.broadcast(shape) for _ in range(count - 1)]
    if not d.chance(0.2):
        return [shape, *others]
    if d.chance(0.4):
        column = (*shape[:-1], 1)[: len(shape)]
        return [column, shape[-1:], *others[1:]]
    return [d.pick(shape[-1:], (), (1, *shape[1:])), *others[1:], shape]


def _number(d: Draw, domain: Domain) -> Any:
    """Sometimes a float beside an integer tensor, which promotes the result."""
    promotes = not d.floating and d.chance(0.2)
    value = d.pick(0.5, 2.0, -2.5) if promotes else d.scalar()
    fits = domain.low <= value <= domain.high and not (domain.nonzero and value == 0)
    return value if fits else type(value)(min(max(1, domain.low), domain.high))


def _each(values: tuple[Any, ...], change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [change(value) if isinstance(value, Tensor) else value for value in values]


def _above_lowest(tensor: Tensor) -> Tensor:
    """Dividing the lowest 32-bit or 64-bit integer by -1 traps, and kills the process."""
    if tensor.dtype not in (torch.int32, torch.int64):
        return tensor
    return replace(tensor, domain=replace(tensor.domain, low=torch.iinfo(tensor.dtype).min + 1, strict=True))


def _division(d: Draw, scalars: Scalars = "either") -> list[Any]:
    """A dividend and a divisor whose quotient is defined."""
    return _each(operands(d, ANY, Domain(nonzero=not d.floating), scalars), _above_lowest)


def _factor(d: Draw) -> Any:
    """An optional multiplier, which may be a float only if the result is."""
    if d.dtype == torch.bool:
        return d.maybe(True, False)
    return d.maybe(2, 1, 0, *((-1, 0.5, 0.0, -2.5) if d.floating else (-3,) * d.dtype.is_signed))


@op("add", numpy=lambda x, y, alpha=True: x + alpha * y)
def add(d: Draw) -> Arguments:
    x, y = operands(d, scalars="either")
    all_bool = all(getattr(value, "dtype", type(value)) in (torch.bool, bool) for value in (x, y))
    return call(x, y, alpha=_factor(d) if d.dtype != torch.bool or all_bool else d.maybe(2, 0))


_NUMBERS = (*INEXACT, *INTEGERS)


@op("sub subtract", dtypes=_NUMBERS, numpy=lambda x, y, alpha=1: x - alpha * y)
def sub(d: Draw) -> Arguments:
    return call(*operands(d, scalars="either"), alpha=_factor(d))


@op("rsub", dtypes=_NUMBERS, numpy=lambda x, y, alpha=1: y - alpha * x)
def rsub(d: Draw) -> Arguments:
    return call(*operands(d, scalars="right"), alpha=_factor(d))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return np.floor_divide(x - np.fmod(x, y), y) if np.result_type(x, y).kind in "iu" else np.trunc(np.divide(x, y))
    return np.floor_divide(x, y) if rounding_mode else np.divide(x, y)


@op("div divide", numpy=_divide)
def div(d: Draw) -> Arguments:
    rounds = not d.dtype.is_complex and d.dtype != torch.bool
    mode = d.maybe("trunc", "floor", "trunc", "floor", None) if rounds else d.maybe(None)
    return call(*(_division(d) if mode else operands(d, scalars="either")), rounding_mode=mode)


_ORDERED = tuple(dtype for dtype in REAL if dtype != torch.bool)

declare("floor_divide", lambda d: call(*_division(d)), dtypes=_ORDERED, numpy=np.floor_divide)
declare("remainder", lambda d: call(*_division(d)), dtypes=_ORDERED, numpy=np.remainder)
declare("fmod", lambda d: call(*_division(d, "right")), dtypes=_ORDERED, numpy=np.fmod)
declare("gcd", lambda d: call(*_each(operands(d), _above_lowest)), dtypes=INTEGERS, numpy=np.gcd)
declare("lcm", lambda d: call(*_each(operands(d), _above_lowest)), dtypes=INTEGERS)

binary("mul multiply", scalars="either", numpy=np.multiply)
binary("true_divide", scalars="either", numpy=np.divide)
binary("atan2 arctan2", dtypes=REAL, numpy=np.arctan2)
binary("hypot", dtypes=FLOATS, numpy=np.hypot)
binary("copysign", scalars="right", dtypes=REAL, numpy=np.copysign)
binary("nextafter", dtypes=FLOATS)
binary("logaddexp", dtypes=INEXACT, numpy=np.logaddexp)
binary("logaddexp2", dtypes=FLOATS, numpy=np.logaddexp2)
binary("xlogy", right=at_least(0), scalars="either", dtypes=REAL, numpy=scipy_special("xlogy"))
binary("maximum", dtypes=REAL, numpy=np.maximum)
binary("minimum", dtypes=REAL, numpy=np.minimum)
binary("fmax", dtypes=REAL, numpy=np.fmax)
binary("fmin", dtypes=REAL, numpy=np.fmin)
binary("heaviside", Domain(also=(0,), grad=False), Domain(grad=False), mixed=False, numpy=np.heaviside)

_PARTS = (torch.float32, torch.float64)
binary("complex", mixed=False, dtypes=_PARTS, numpy=lambda real, imag: real + 1j * imag)
# PyTorch leaves the result undefined for a negative or NaN modulus, and for an infinite angle.
_MODULUS, _ANGLE = at_least(0, strict=True), Domain(finite=True)
binary("polar", _MODULUS, _ANGLE, mixed=False, dtypes=_PARTS, numpy=lambda radius, angle: radius * np.exp(1j * angle))


def power(d: Draw) -> Arguments:
    """Kernels have a path of their own for each of the common exponents."""
    base = at_least(0) if d.floating and not d.chance(0.3) else ANY
    if d.chance(0.35):
        exponents = (2, 3, 1, 0, 0.5, 2.0, 0.0, -0.5, -1.0, -2.0, 1.7, 7, *(-1, -2) * d.floating)
        return call(d.tensor(d.shape(), base), d.pick(*exponents))
    return call(*operands(d, base, ANY if d.floating else between(0, 9), "either"))


declare("pow", power, numpy=np.power)
declare("float_power", power, numpy=np.float_power)


@op("ldexp", numpy=lambda x, exponent: x * np.exp2(exponent.astype(np.result_type(exponent, float))))
def ldexp(d: Draw) -> Arguments:
    first, second = shapes(d, 2)
    dtype = d.pick(torch.int32, d.dtype, torch.int64, d.other_dtype())
    return call(d.tensor(first), d.tensor(second, dtype=dtype))


def _three(d: Draw, last: Domain = ANY) -> list[Tensor]:
    first, second, third = shapes(d, 3)
    if d.chance(0.06):
        return [d.tensor(first), *d.twice(d.tensor(second, last))]
    return [d.tensor(first), d.tensor(second, dtype=d.other_dtype()), d.tensor(third, last)]


@op("addcmul", dtypes=_NUMBERS, numpy=lambda x, y, z, value=1: x + value * y * z)
def addcmul(d: Draw) -> Arguments:
    return call(*_three(d), value=_factor(d))


@op("addcdiv", dtypes=INEXACT, numpy=lambda x, y, z, value=1: x + value * y / z)
def addcdiv(d: Draw) -> Arguments:
    return call(*_three(d), value=_factor(d))


@op("lerp", dtypes=INEXACT, numpy=lambda start, end, weight: start + weight * (end - start))
def lerp(d: Draw) -> Arguments:
    start, end, weight = shapes(d, 3)
    if d.chance(0.4):
        return call(d.tensor(start), d.tensor(end), d.pick(0.5, 0.25, 0.9, 0, 1, 0.0, 1.0, -0.5, 2))
    return call(d.tensor(start), d.tensor(end), d.tensor(weight, d.pick(between(0, 1), ANY)))


@op("clamp clip", dtypes=_ORDERED, numpy=lambda x, min=None, max=None: np.clip(x, min, max))
def clamp(d: Draw) -> Arguments:
    """The bounds are drawn apart, so they also cross."""
    shape, *others = shapes(d, 3)
    tensors = d.chance(0.45)
    low, high = (d.tensor(other, dtype=d.other_dtype()) if tensors else _number(d, ANY) for other in others)
    low, high = d.pick((low, high), (low, OMIT), (OMIT, high), (low, high), (None, high), (low, None))
    return call(d.tensor(shape), min=low, max=high)


binary("clamp_min", scalars="right", dtypes=_ORDERED, numpy=np.maximum)
binary("clamp_max", scalars="right", dtypes=_ORDERED, numpy=np.minimum)


@op("where", numpy=np.where, limits={"method": "Tensor.where takes the condition second."})
def where(d: Draw) -> Arguments:
    condition, first, second = shapes(d, 3)
    x = _number(d, ANY) if d.chance(0.15) else d.tensor(first)
    y = _number(d, ANY) if d.chance(0.2) else d.tensor(second, dtype=d.other_dtype())
    return call(d.tensor(condition, dtype=torch.bool), x, y)


@op("Tensor.where", numpy=lambda x, condition, y: np.where(condition, x, y))
def where_method(d: Draw) -> Arguments:
    first, condition, second = shapes(d, 3)
    y = _number(d, ANY) if d.chance(0.25) else d.tensor(second, dtype=d.other_dtype())
    return call(d.tensor(first), d.tensor(condition, dtype=torch.bool), y)
