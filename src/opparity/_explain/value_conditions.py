"""Which property of the values a failure needs. Each is found by treating the values so that they lack it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from opparity._cases.case import HUGE, Case, Tensor
from opparity._cases.values import period_of, values_of
from opparity._checks.outcome import Outcome
from opparity._explain import edits
from opparity._explain.conditions import Condition
from opparity._explain.shrink_cache import ShrinkCache, passed

LARGE, SMALL = 8.0, 0.05


class _Feature(NamedTuple):
    text: str
    key: str
    present: Callable[[torch.Tensor], torch.Tensor]
    treat: edits.Change


def _replacing(text: str, key: str, present: Callable[[torch.Tensor], torch.Tensor], instead: float = 1.25) -> _Feature:
    return _Feature(text, key, present, lambda v: v.masked_fill(present(v), instead))


def _has_ties(values: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values.unique().numel() < values.numel())


def _has_large_mean(values: torch.Tensor) -> torch.Tensor:
    finite = values.nan_to_num(0, 0, 0)
    mean, spread = finite.mean().abs(), finite.std(correction=0)
    return (mean > 8 * spread) & (mean > LARGE) & (spread > 0)


_FEATURES = (
    _replacing("{} has a NaN", "nan", torch.isnan),
    _replacing("{} has an infinity", "inf", torch.isinf),
    _Feature("{} has a large mean", "mean", _has_large_mean, lambda v: v - v.mean()),
    _Feature("|{}| > ", "large", lambda v: v.isfinite() & (v.abs() > LARGE), lambda v: _clamped(v, 0, 3)),
    _Feature("|{}| < ", "small", lambda v: (v != 0) & (v.abs() < SMALL), lambda v: _clamped(v, 0.5, math.inf)),
    _replacing("{} has a negative zero", "zero", lambda v: (v == 0) & v.signbit(), 0.0),
    _replacing("{} has a zero", "zero", lambda v: v == 0),
    _Feature("{} is negative", "negative", lambda v: v < 0, torch.abs),
    _Feature("{} has ties", "ties", _has_ties, lambda v: v + torch.arange(v.numel()).view(v.shape)),
)


def value_conditions(cache: ShrinkCache, case: Case) -> list[Condition]:
    conditions = []
    for name, spec in case.arguments.items():
        if spec.numel == 0 or spec.dtype == torch.bool or spec.dtype.is_complex:
            continue
        for feature in _features(spec):
            if feature.present(_numbers(spec)).any() and _cured(cache, case, name, feature.treat):
                # A large quotient is one cause, whichever operand makes it large.
                text, by_size = feature.text.format(name), feature.key in ("large", "small")
                if by_size:
                    negative = feature.key == "large" and _cured(cache, case, name, _large_ones_positive)
                    text = (f"{name} < -" if negative else text) + _threshold(cache, case, name, feature.key == "large")
                key = feature.key if by_size else f"{feature.key} {name}"
                conditions.append(Condition(text, key, functools.partial(_has, name, feature), trait=feature.key))
                break
    if not conditions and (redrawn := edits.redrawn(case)) != case and cache.passes(redrawn):
        return [Condition(_particular_values(case), "values")]
    return conditions


def _particular_values(case: Case) -> str:
    """Those of a tensor that shrank to one number can be given."""
    numbers = {name: _numbers(t).unique() for name, t in case.arguments.items() if t.dtype.is_floating_point}
    if not numbers or any(len(values) != 1 for values in numbers.values()):
        return "with particular values"
    return "at values such as " + " and ".join(f"{name} = {values.item():.7g}" for name, values in numbers.items())


def _features(spec: Tensor) -> Iterator[_Feature]:
    for special in spec.domain.also:
        yield _replacing(f"{{}} holds {special}", "special", lambda v, s=special: v == s, spec.domain.low)  # type: ignore[misc]
    yield from _FEATURES


def _numbers(spec: Tensor) -> torch.Tensor:
    return (period_of(spec) if spec.numel > HUGE else values_of(spec)).double()


def _cured(cache: ShrinkCache, case: Case, name: str, treat: edits.Change) -> bool:
    return passed(_treated(cache, case, name, treat))


def _treated(cache: ShrinkCache, case: Case, name: str, treat: edits.Change) -> Outcome | None:
    probe = edits.revalued(name, lambda values: treat(values.double()))(case)
    return None if probe is None else cache.outcomes([probe])[0]


def _has(name: str, feature: _Feature, case: Case) -> bool:
    spec = case.tensors.get(name)
    return bool(spec and spec.numel and not spec.dtype.is_complex and feature.present(_numbers(spec)).any())


def _large_ones_positive(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.isfinite() & (values < -LARGE), -values, values)


def _clamped(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return torch.where(values.isfinite(), values.sign() * values.abs().clamp(low, high), values)


def _threshold(cache: ShrinkCache, case: Case, name: str, large: bool) -> str:
    """The most extreme magnitude that does not fail, by bisection of its logarithm."""
    sizes = _numbers(case.tensors[name]).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    good, bad = (3.0, sizes.max().item()) if large else (0.5, sizes.min().item())
    for _ in range(12):
        if abs(math.log(bad / good)) < 0.03:
            break
        middle = math.sqrt(good) * math.sqrt(bad)
        low, high = (0, middle) if large else (middle, math.inf)
        outcome = _treated(cache, case, name, functools.partial(_clamped, low=low, high=high))
        # Close to the threshold, a case is often undecided. The figure is where it starts to fail.
        cured = outcome is not None and outcome.failure is None
        good, bad = (middle, bad) if cured else (good, middle)
    return f"{float(f'{good:.2g}'):g}".replace("e+", "e").replace("e0", "e").replace("e-0", "e-")
