"""One value beside what it should be: the error of each element, and the worst of them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from opparity._aten.precision import accumulator, inexact, unit
from opparity._reference.envelope import WIDTH
from opparity._reference.noise import all_finite

LIBRARY_UNITS = 16
"""Good vector libraries are up to about 4 ulps off in one function, and many operators call two."""
_UNDERFLOW_MARGIN = 128
"""A result this close to the smallest normal number often has a factor below it, which may be flushed to zero."""
_EAGER_SHARE = 0.25
_SMALL = 0.01
"""An error below this share of the output's typical size is `imprecise`."""


@dataclass(frozen=True)
class Deviation:
    """The worst element that rounding does not explain."""

    index: tuple[int, ...]
    got: Any
    expected: Any
    allowed: float
    count: int
    shape: tuple[int, ...]
    small: bool
    eager: Any = None
    dtype: torch.dtype | None = None
    out_of_range: bool = False
    """Whether an intermediate that overflows or underflows would explain it."""
    elements: tuple[torch.Tensor, ...] = field(default=(), compare=False, repr=False)
    """For a plot: got, expected, error, allowed error, and whether it is wrong."""


@dataclass(frozen=True)
class Comparison:
    """One value in float64, beside what it is compared with."""

    got: torch.Tensor
    expected: torch.Tensor
    eager: torch.Tensor | None
    dtype: torch.dtype
    error: torch.Tensor
    eager_error: torch.Tensor
    slack: torch.Tensor

    def allowed(self, envelope: torch.Tensor) -> torch.Tensor:
        share = _EAGER_SHARE * inexact(self.dtype)
        return self.slack + WIDTH * (envelope + share * self.eager_error.nan_to_num(0, 0, 0))

    def eager_within(self, envelope: torch.Tensor) -> torch.Tensor:
        return self.eager_error <= self.slack + WIDTH * envelope

    def eager_exceeds(self, envelope: torch.Tensor) -> bool:
        return not self.eager_within(envelope).all()


def slack_of(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The error that needs no explanation: the result's own rounding, a library's few ulps, and underflow."""
    if not inexact(dtype):
        return torch.zeros(expected.shape, dtype=torch.float64)
    info = torch.finfo(dtype)
    underflow = info.tiny * info.eps if info.tiny > 1e-30 else _UNDERFLOW_MARGIN * info.tiny
    relative = 2 * unit(dtype) + LIBRARY_UNITS * unit(accumulator(dtype))
    return expected.abs().nan_to_num(0, 0, 0) * relative + underflow


def distance_of(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, loose: bool) -> torch.Tensor:
    """With `loose`, one non-finite value is as good as another."""
    if not inexact(dtype):
        return (got != expected).double()
    distance = (got - expected).abs()
    if all_finite(distance):
        return distance
    largest, distance = torch.finfo(dtype).max, distance.nan_to_num(torch.inf, torch.inf)
    if not dtype.is_complex:
        overflowed = got.isinf() & expected.isfinite() & (got.sign() == expected.sign())
        distance = torch.where(overflowed, (largest - expected.abs()).clamp(min=0), distance)
    same = (got == expected) | (got.isnan() & expected.isnan())
    if loose:
        same |= ~got.isfinite() & ~(expected.abs() <= largest)
    return distance.masked_fill(same, 0)


def resolution_of(c: Comparison, allowed: torch.Tensor, quantile: float) -> float | None:
    if not inexact(c.dtype):
        return None
    size = c.expected.abs()
    ratios = (allowed / size)[(size > 0) & size.isfinite()]
    return ratios.kthvalue(int(quantile * (len(ratios) - 1)) + 1).values.item() if len(ratios) else None


def is_swamped(c: Comparison, allowed: torch.Tensor) -> bool:
    """Whether even zeros would have passed almost everywhere."""
    if allowed.isinf().double().mean() > 0.9:
        return True
    return (resolution_of(c, allowed, 0.1) or 0) >= 1


def deviation_of(c: Comparison, wrong: torch.Tensor, allowed: torch.Tensor, scale: float = 0) -> Deviation | None:
    """`scale` is a size beside which an error may be small, whatever the sizes of the elements."""
    if not wrong.any():
        return None
    excess = (c.error / allowed.clamp(min=1e-300)).masked_fill(~wrong, -1)
    index = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
    small = False
    if inexact(c.dtype):
        size = c.expected.abs().nan_to_num(0, 0, 0)
        small = bool((c.error <= _SMALL * torch.maximum(size, size.median()).clamp(min=scale))[wrong].all())
    eager = None if c.eager is None else c.eager[index].item()
    got, expected = c.got[index].item(), c.expected[index].item()
    if inexact(c.dtype) and not _holds(c.dtype, expected):
        expected = c.expected[index].to(c.dtype).item()
    worst = index, got, expected, allowed[index].item(), int(wrong.sum()), tuple(wrong.shape), small, eager, c.dtype
    return Deviation(*worst, elements=(c.got, c.expected, c.error, allowed, wrong))


def _holds(dtype: torch.dtype, value: complex) -> bool:
    return not abs(value) > torch.finfo(dtype).max
