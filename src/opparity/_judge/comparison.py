"""One value beside what it should be: the error of each element, and the worst of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opparity._aten.precision import accumulator, all_finite, differs, inexact, is_float8, rms, step_unit, unit, wide
from opparity._judge.evidence import WIDTH, Facts

LIBRARY_UNITS = 16
"""Good vector libraries are up to about 4 ulps off in one function, and many operators call two."""
_UNDERFLOW_MARGIN = 128
"""A result this close to the smallest normal number often has a factor below it, which may be flushed to zero."""
_EAGER_SHARE = 0.25
"""Of eager's own error, which stands for the insides of its kernel and is added to the envelope."""
_LIKE_ROUNDING = 16
_SMALL = 0.01
"""An error below this share of the output's typical size is `imprecise`."""
CLIP = 6
"""The most that one element's error counts for in a statistic, in its own units."""


class Statistic(NamedTuple):
    """A measure of many elements' errors that rounding does not explain. Each error is divided by its unit."""

    kind: str
    """`scale` is their slope against the expected values, and `size` their RMS. The others are their mean: `offset` in
    envelopes, `toward zero` and `downward` in last places, where a positive mean is the opposite direction."""
    region: tuple[slice, ...]
    value: float
    limit: float
    units: torch.Tensor
    """For the whole value. Infinite for an element that is left out."""


class Window(NamedTuple):
    """The part of a large value that was judged."""

    shape: tuple[int, ...]
    """Of the whole value."""
    indices: Mapping[int, torch.Tensor]
    """Those that it has of each axis that is cut."""
    flat: bool
    """The indices are positions in the flattened value instead."""

    def place(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Where one of its elements lies in the whole."""
        if self.flat:
            return tuple(int(i) for i in torch.unravel_index(self.indices[0][index[0]], self.shape))
        return tuple(int(self.indices[axis][i]) if axis in self.indices else i for axis, i in enumerate(index))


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
    statistic: Statistic | None = field(default=None, compare=False, repr=False)
    """What failed, if no element is too far off by itself."""
    diagnosis: str | None = None
    window: Window | None = field(default=None, compare=False, repr=False)
    """If the index, the shape and the elements are those of a window."""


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

    @cached_property
    def shared_slack(self) -> torch.Tensor:
        """The error that every element may have in the same direction: that of one factor which they share."""
        if accumulator(self.dtype) == self.dtype or not self.dtype.is_floating_point:
            return self.slack
        return self.slack - unit(self.dtype) * self.expected.abs().nan_to_num(0, 0, 0)

    def allowed(self, envelope: torch.Tensor) -> torch.Tensor:
        """Eager's error counts only where it is like rounding. One that overflows, or is a fault, licenses nothing."""
        own = self.slack + WIDTH * envelope
        if self.eager is None or not inexact(self.dtype):
            return own
        mild = (self.eager_error <= _LIKE_ROUNDING * own) | (self.eager_error <= self.expected.abs() / 10)
        return own + WIDTH * _EAGER_SHARE * self.eager_error.where(mild & self.eager.isfinite(), 0).nan_to_num(0, 0, 0)

    def eager_within(self, envelope: torch.Tensor) -> torch.Tensor:
        return self.eager_error <= self.slack + WIDTH * envelope

    def resolution(self, allowed: torch.Tensor) -> float | None:
        """The relative error that would be caught at the median element."""
        size = self.expected.abs() if inexact(self.dtype) else torch.zeros(allowed.shape)
        ratios = (allowed / size)[(size > 0) & size.isfinite()]
        return ratios.median().item() if len(ratios) else None

    def swamped(self, allowed: torch.Tensor) -> torch.Tensor:
        """The elements that needed an allowance so large that a zero would have passed too.

        One that is tiny beside the whole value, as a zero of a spectrum is, has still been shown to be tiny.
        """
        if not inexact(self.dtype):
            return allowed.isinf() & (self.error > 0)
        return (allowed >= self.expected.abs().clamp(min=_SMALL * rms(self.expected).sum())) & (self.error > self.slack)

    def small_error(self, scale: float = 0) -> torch.Tensor:
        """The largest that is small beside the element itself, the typical element or `scale`."""
        size = self.expected.abs().nan_to_num(0, 0, 0)
        return _SMALL * torch.maximum(size, size.median()).clamp(min=scale)

    def is_small(self, scale: float = 0) -> torch.Tensor:
        return self.error <= self.small_error(scale)

    def deviation(self, wrong: torch.Tensor, allowed: torch.Tensor, scale: float = 0) -> Deviation | None:
        if not wrong.any():
            return None
        excess = (self.error / allowed.clamp(min=1e-300)).masked_fill(~wrong, -1)
        index = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
        small = inexact(self.dtype) and bool(self.is_small(scale)[wrong].all())
        eager = None if self.eager is None else self.eager[index].item()
        got, expected = self.got[index].item(), self.expected[index].item()
        if inexact(self.dtype) and abs(expected) > torch.finfo(self.dtype).max:
            expected = self.expected[index].to(self.dtype).item()
        worst = index, got, expected, allowed[index].item(), int(wrong.sum()), tuple(wrong.shape), small, eager
        return Deviation(*worst, self.dtype, elements=(self.got, self.expected, self.error, allowed, wrong))


def compared(
    got: torch.Tensor, expected: torch.Tensor, eager: torch.Tensor | None, facts: Callable[[], Facts]
) -> Comparison:
    """An element that equals eager's has no error. The facts are asked for only if something is not finite."""
    dtype = got.dtype
    got, expected = got.to(wide(dtype)), expected.to(wide(dtype))
    eager = None if eager is None else eager.to(wide(dtype))
    finite = not inexact(dtype) or (all_finite(got) and (eager is None or all_finite(eager)))
    loose = not finite and (dtype.is_complex or facts().accumulates)
    error = distance_of(got, expected, dtype, loose)
    if is_float8(dtype):
        # Past its range, a cast to float8 saturates on some devices and is not finite on others.
        largest = torch.finfo(dtype).max
        error = error.masked_fill((expected.abs() > largest) & ~(got * expected.sign() < largest), 0)
    if eager is None:
        return Comparison(got, expected, None, dtype, error, torch.zeros_like(error), slack_of(expected, dtype))
    if loose and not (dtype.is_complex or facts().normalises):
        error = error.masked_fill(got.isnan() & expected.isinf() & (eager == expected), torch.inf)
    errors = error.where(differs(got, eager), 0), distance_of(eager, expected, dtype, loose)
    return Comparison(got, expected, eager, dtype, *errors, slack_of(expected, dtype))


def slack_of(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The error that needs no explanation: the result's own rounding, a library's few ulps, and underflow."""
    if not inexact(dtype):
        return torch.zeros(expected.shape, dtype=torch.float64)
    info = torch.finfo(dtype)
    underflow = info.tiny * info.eps if info.tiny > 1e-30 else _UNDERFLOW_MARGIN * info.tiny
    underflow = underflow / 2 if is_float8(dtype) else underflow
    relative = unit(dtype) + step_unit(dtype) + LIBRARY_UNITS * unit(accumulator(dtype))
    return expected.abs().nan_to_num(0, 0, 0) * relative + underflow


def distance_of(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, loose: bool) -> torch.Tensor:
    """With `loose`, a NaN is as good as an infinity."""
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
        flipped = not dtype.is_complex and got * expected < 0
        same |= ~(got.isfinite() | (expected.abs() <= largest) | flipped)
    return distance.masked_fill(same, 0)
