"""Tests of how a value's errors are distributed. Rounding averages out over many elements, and a fault does not.

Each error is measured in its own element's envelope. The bias and the size of those errors, over the whole value and
over each of its tiles, are held to what the other runs in the evidence give.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from opparity._aten.precision import accumulator, unit
from opparity._judge import tiles
from opparity._judge.comparison import CLIP, Comparison, Deviation, Statistic
from opparity._judge.evidence import FEWEST, Scatter

FALSE_ALARM_RATE = 1e-6
"""For each test of one value, if its errors are normal and no larger than the envelope says."""
_SIZE, _WIDE_SIZE = 1.7, 2.5
"""The RMS error that passes, in envelopes. Honest float32 algorithms differ more than those that round at the end."""
_LEGAL_MARGIN, _EAGER_MARGIN = 1.25, 2
_WIDE_SHARED = 1.75
"""In envelopes, the largest error of one rounding."""
_TRUNCATED, _UNBIASED = 0.3, 0.15
"""Mean errors in last places. Truncation gives 0.5."""
_KINDS = ("scale", "offset", "size")


class Excess(NamedTuple):
    """How many times its limit one statistic is."""

    times: float
    statistic: Statistic


class Errors:
    def __init__(self, c: Comparison, spread: torch.Tensor | None = None, leave_out: torch.Tensor | None = None):
        """Without a spread, nothing but the result is taken to round."""
        self._c, self.narrow = c, accumulator(c.dtype) != c.dtype
        shared = c.shared_slack
        spread = torch.zeros_like(shared) if spread is None else spread
        floor = torch.maximum(shared, unit(c.dtype) * c.expected.abs()) / 2
        self.spread, self.envelope = spread, torch.maximum(spread, floor)
        inside = (c.got + spread).isfinite() & (c.expected.abs() <= torch.finfo(c.dtype).max)
        usable = inside & ((c.expected != 0) | (spread > 0))
        self.usable = usable if leave_out is None else usable & ~leave_out
        self.count = int(self.usable.sum())
        self.signal = self.scaled(c.expected)
        """The exact values, in envelopes."""
        self._shared = self.scaled(torch.maximum(shared, spread * (1 if self.narrow else _WIDE_SHARED)))
        self.own = self.scaled(c.got - c.expected)

    @staticmethod
    def apply_to(dtype: torch.dtype, count: int) -> bool:
        """Float64 has no wider oracle to show a bias against."""
        return dtype.is_floating_point and dtype != torch.float64 and count >= FEWEST

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        return (values / self.envelope).where(self.usable, 0).nan_to_num(0).float()

    def worst(
        self, scatter: Scatter | None = None, errors: torch.Tensor | None = None, margin: float = 1
    ) -> Excess | None:
        """The statistic that is furthest past `margin` times its limit. A test of the whole value goes first.

        Without a scatter the elements are taken to round independently, which sets the lowest limits.
        `errors` are in envelopes, and stand in for the subject's.
        """
        if self.count < FEWEST:
            return None
        own = self._features(self.own if errors is None else errors)
        whole, *parts = tiles.tilings(tuple(self.own.shape))
        found = [*self._direction(scatter, margin)] if errors is None and self.narrow else []
        found = found or [*self._past_limit(whole, own, scatter, margin)]
        found = found or [excess for part in parts for excess in self._past_limit(part, own, scatter, margin)]
        return max(found, key=lambda excess: excess.times, default=None)

    def resolution(self, scatter: Scatter) -> float | None:
        """The smallest error in proportion to every element that the test of bias would catch."""
        if self.count < FEWEST or not (power := self.signal.double().square().sum().item()):
            return None
        shape = tuple(self.own.shape)
        limit = self._limits(shape, scatter)[0].sum() + (self.signal * self.own).sum().abs()
        return limit.item() / power

    def deviation(self, found: Statistic) -> Deviation:
        """The elements of its region count as wrong where they are further off than a bias may be."""
        inside = torch.zeros_like(self.usable)
        inside[found.region] = self.usable[found.region]
        beyond = inside & (self.own.abs() > self._shared)
        deviation = self._c.deviation(beyond if beyond.any() else inside, self._shared * self.envelope)
        assert deviation is not None
        return replace(deviation, statistic=found)

    def _features(self, errors: torch.Tensor) -> torch.Tensor:
        """What is summed over a part for each kind of test. One far element must not decide it."""
        errors = errors.clamp(-CLIP, CLIP)
        return torch.stack([errors * self.signal, errors, errors.square()])

    @cached_property
    def _weights(self) -> torch.Tensor:
        """Summed over a part: its elements, their signal's power, and the two biases that one shared rounding gives."""
        return torch.stack([self.usable.float(), self.signal.square(), self._shared * self.signal.abs(), self._shared])

    @cached_property
    def _plain(self) -> list[torch.Tensor]:
        """The errors of eager and of the correctly rounded result."""
        c = self._c
        results = (c.eager, c.expected.to(c.dtype).double() if self.narrow or c.eager is None else None)
        return [self.scaled(values - c.expected) for values in results if values is not None]

    def _runs(self, runs: torch.Tensor) -> list[torch.Tensor]:
        return [self.scaled(errors) for errors in Scatter.errors(runs, self.spread)]

    def _measured(self, features: torch.Tensor, part: tiles.Shape, count: torch.Tensor) -> torch.Tensor:
        totals = tiles.sums(features, part)
        totals[2] = (totals[2] / count.clamp(min=1)).sqrt()
        return totals

    def _limits(self, part: tiles.Shape, scatter: Scatter | None) -> torch.Tensor:
        """For each kind of test and each part: what may be systematic, plus what chance may add."""
        count, power, *shared = tiles.sums(self._weights, part)

        def measured(runs: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.stack([self._measured(self._features(errors), part, count) for errors in runs])

        others = measured(self._plain).abs().amax(0) * _EAGER_MARGIN
        chance = torch.stack([power.sqrt(), count.sqrt(), (2 * count).clamp(min=1).rsqrt()])
        if scatter is not None and len(scatter.legal):
            others = torch.maximum(others, measured(self._runs(scatter.legal)).abs().amax(0) * _LEGAL_MARGIN)
        if scatter is not None and len(scatter.jittered) > 1:
            runs = measured(self._runs(scatter.jittered))
            seen = torch.cat([runs[:, :2].square().mean(0).sqrt(), runs[:, 2:].std(0)])
            # A few runs say little of one part, so each is given at least what is typical of them all.
            typical = (seen / chance).nan_to_num(0, 0, 0).square().flatten(1).mean(1).sqrt().clamp(min=1)
            chance = torch.maximum(seen, chance * typical.view(-1, *[1] * count.ndim))
        size = others[2].clamp(min=_SIZE if self.narrow else _WIDE_SIZE)
        # Errors that are larger than the envelope's also vary more.
        chance[2] *= _SIZE
        return torch.stack([shared[0] + others[0], shared[1] + others[1], size]) + _deviates(count.numel()) * chance

    def _past_limit(
        self, part: tiles.Shape, own: torch.Tensor, scatter: Scatter | None, margin: float
    ) -> Iterator[Excess]:
        count, power = tiles.sums(self._weights[:2], part)
        values = self._measured(own, part, count)
        if scatter is not None and not (values.abs() > self._limits(part, None) * margin).any():
            return
        limits = self._limits(part, scatter) * margin
        times = (values.abs() / limits).nan_to_num(0, 0, 0) * (count >= FEWEST)
        if times.max() > 1:
            kind, *position = (int(index) for index in torch.unravel_index(times.argmax(), times.shape))
            where, at = tiles.region(tuple(self.own.shape), part, tuple(position)), (kind, *position)
            divisor = (power, count, torch.ones_like(count))[kind][tuple(position)]
            numbers = (values[at] / divisor).item(), (limits[at] / divisor).item()
            units = self.envelope.masked_fill(~self.usable, torch.inf)
            yield Excess(times[at].item(), Statistic(_KINDS[kind], where, *numbers, units))

    def _direction(self, scatter: Scatter | None, margin: float) -> Iterator[Excess]:
        """Finds rounding in one direction. Its bias follows each element's last place, and a factor's does not."""
        c, info = self._c, torch.finfo(self._c.dtype)
        size = c.expected.abs().where(self.usable, 1).clamp(min=info.tiny)
        place = torch.exp2(size.log2().floor()) * info.eps
        weights = (place / self.envelope).square().where(self.usable & (size > info.tiny) & (size % place > 0), 0)
        if not weights.any():
            return
        weights, digits = weights / weights.sum(), size / place * info.eps
        centred = digits - (weights * digits).sum()
        # Weighted least squares of the error in last places on the leading digits. This row gives the constant term.
        constant = weights * (1 - centred * (weights * digits).sum() / (weights * centred.square()).sum())
        for kind, units in (("toward zero", place.copysign(c.expected)), ("downward", place)):
            rows = torch.stack([weights, constant]).flatten(1) * (self.envelope / units).where(self.usable, 0).flatten()
            mean, term = (rows @ self.own.clamp(-CLIP, CLIP).double().flatten()).tolist()
            if not (abs(mean) > _TRUNCATED * margin and term / mean > 2 * _TRUNCATED):
                continue
            honest = [*self._plain, *(self._runs(scatter.legal) if scatter else ())]
            if any((rows[0] @ errors.double().flatten()).abs() > _UNBIASED for errors in honest):
                continue
            # Truncation errs by no more than rounding does, so the subject's own scatter is the better estimate.
            noise = (self.own - mean * self.scaled(units)).square().sum().div(self.count).sqrt().clamp(min=0.1)
            chance = noise * rows[1].norm()
            for errors in self._runs(scatter.jittered) if scatter else ():
                chance = torch.maximum(chance, (rows[1] @ errors.double().flatten()).abs() / 2)
            if abs(term) > _deviates(1) * chance:
                whole = tuple(slice(0, length) for length in self.own.shape)
                units = units.masked_fill(weights * self.count < 0.25, torch.inf)
                yield Excess(abs(mean) / _TRUNCATED, Statistic(kind, whole, mean, _UNBIASED, units))


def _deviates(parts: int) -> float:
    """How many standard deviations keep to the rate of false alarms over this many parts."""
    return -statistics.NormalDist().inv_cdf(FALSE_ALARM_RATE / 2 / parts)
