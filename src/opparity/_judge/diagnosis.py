"""Says how a wrong value is wrong, where one description accounts for its errors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opparity._cases.observation import Slot
from opparity._judge.comparison import Comparison, Deviation, Statistic
from opparity._judge.distribution import Errors
from opparity._judge.evidence import FEWEST, WIDTH, Evidence, Scatter

_LEFT_BY_A_MATCH, _LEFT_BY_A_FIT = 0.25, 0.1
"""The share of the squared error that may be left: by a fault's own pattern, and by a rough fit."""
_DIRECTIONS = {"toward zero": ("toward zero", "away from zero"), "downward": ("down", "up")}
_MOST_LISTED = 4
_LEAST_ROW = 16


class _Fit(NamedTuple):
    text: str
    left: torch.Tensor
    """The errors that it does not account for, in envelopes."""


def diagnose(slot: Slot, c: Comparison, deviation: Deviation, evidence: Evidence, whole: bool) -> str | None:
    """Unless it is the `whole` value, the places in it say nothing."""
    statistic = deviation.statistic
    if statistic and statistic.kind in _DIRECTIONS:
        return direction(statistic)
    if not c.dtype.is_floating_point or c.got.numel() < 2:
        return None
    errors = Errors(c, evidence.spread(slot, "with_internals"))
    diagnosis = _Diagnosis(c, errors, evidence.scatter(slot, "with_internals"), deviation.elements[-1])
    if place := diagnosis.place(evidence.facts(slot).attends):
        return place if whole else None
    if (~errors.usable & deviation.elements[-1]).any() or errors.count < 2:
        return None
    scale = diagnosis.scale(errors.usable)
    scale = scale if scale and diagnosis.is_rounding(scale.left) else None
    suspects = (_Fit(text, errors.scaled(c.got - values)) for text, values in evidence.suspects(slot))
    match = min(suspects, key=lambda fit: _power(fit.left), default=None) if errors.count >= FEWEST else None
    if match and diagnosis.explains(match) and not (scale and _power(scale.left) < 2 * _power(match.left)):
        return match.text
    if scale:
        return f"{scale.text} everywhere"
    return next((fit.text for fit in diagnosis.simple_fits() if diagnosis.is_rounding(fit.left)), diagnosis.roughly())


def direction(statistic: Statistic) -> str:
    return f"rounds {_DIRECTIONS[statistic.kind][statistic.value > 0]}, not to the nearest number"


def by_factor(error: float) -> str:
    """Words a relative error."""
    if abs(error) >= 0.5:
        return "zero" if abs(1 + error) < 1e-9 else f"{1 + error:.3g} times the expected value"
    percent = float(f"{abs(error) * 100:.2g}")
    amount = f"{percent:.{max(1 - math.floor(math.log10(percent)), 0)}f}%" if percent >= 0.01 else f"{abs(error):.1e}"
    return f"{amount} too {'large' if error > 0 else 'small'}"


class _Diagnosis:
    def __init__(self, c: Comparison, errors: Errors, scatter: Scatter | None, wrong: torch.Tensor) -> None:
        self._c, self._errors, self._scatter, self._wrong = c, errors, scatter, wrong
        self._own, self._signal = (self._scaled(values) for values in (c.got - c.expected, c.expected))

    def _scaled(self, values: torch.Tensor) -> torch.Tensor:
        """In float64, since a gross error is many envelopes and what a fit leaves of it is few."""
        return (values / self._errors.envelope).where(self._errors.usable, 0).nan_to_num(0)

    def explains(self, fit: _Fit) -> bool:
        return _power(fit.left) <= _LEFT_BY_A_MATCH * _power(self._own)

    def roughly(self) -> str | None:
        """A factor that accounts for most of the error, both in total and at the typical element."""
        expected, error = (values[self._errors.usable] for values in (self._c.expected, self._c.got - self._c.expected))
        factor = (error * expected).sum() / expected.square().sum()
        left = (error - factor * expected).square()
        fits = all(of(left) < _LEFT_BY_A_FIT * of(error.square()) for of in (torch.sum, torch.median))
        return f"about {by_factor(factor.item())} on the whole" if fits and len(error) >= FEWEST else None

    def is_rounding(self, left: torch.Tensor) -> bool:
        """Whether what a fit leaves would pass, and is much less than there was."""
        grown = (self._c.got / self._c.expected).abs()[self._errors.usable].nanmedian().clamp(min=1)
        left = left / grown
        passes = left.abs().max() <= WIDTH and self._errors.worst(self._scatter, left.float()) is None
        return bool(passes) and _power(left) <= _power(self._own) / 2

    def scale(self, where: torch.Tensor) -> _Fit | None:
        signal = self._signal * where
        error = (self._own * signal).sum() / signal.square().sum()
        if not error.isfinite() or not error:
            return None
        return _Fit(by_factor(error.item()), self._own - error * signal)

    def simple_fits(self) -> Iterator[_Fit]:
        """A constant error, and then a factor or a constant for each row or column."""
        ones, shape = self._scaled(torch.ones_like(self._own)), self._own.shape
        offset = (self._own * ones).sum() / ones.square().sum()
        yield _Fit(f"off by {offset.item():.2g} everywhere", self._own - offset * ones)
        for axis, name in ((-1, "row"), (-2, "column")) if len(shape) > 1 else ():
            for basis, kind in ((self._signal, "factor"), (ones, "constant")) if shape[axis] >= _LEAST_ROW else ():
                fitted = (self._own * basis).sum(axis, keepdim=True) / basis.square().sum(axis, keepdim=True)
                fitted = fitted.nan_to_num(0, 0, 0)
                largest = fitted.flatten()[fitted.abs().argmax()].item()
                worst = by_factor(largest) if kind == "factor" else f"off by {largest:.2g}"
                text = f"{name}s are off by a {kind} of their own; the worst is {worst}"
                yield _Fit(text, self._own - fitted * basis)

    def place(self, attends: bool) -> str | None:
        """The few indices of each axis that hold all the error, if what lies outside them would pass."""
        shape, names = self._own.shape, _axis_names(self._own.ndim, attends)
        far = self._wrong & ~self._errors.usable
        squares = self._own.clamp(-WIDTH, WIDTH).square().masked_fill(far, WIDTH**2)
        counted, inside, texts = self._errors.usable | far, torch.ones_like(far), list[str]()
        for axis in range(len(shape)):
            others = [other for other in range(len(shape)) if other != axis]
            totals, counts = (_summed(values * inside, others) for values in (squares, counted))
            found = _faulty(totals, counts, _summed(self._wrong & inside & (squares > 9), others) > 0)
            if found and (text := _listed(found, shape[axis], names[axis])):
                chosen = torch.zeros(shape[axis], dtype=torch.bool).index_fill(0, torch.tensor(found), True)
                narrowed = inside & chosen.view([-1 if other == axis else 1 for other in range(len(shape))])
                if not (far & ~narrowed).any() and self._passes_outside(narrowed):
                    inside, texts = narrowed, [*texts, text]
        if not texts or self._wrong.sum() < 2:
            return None
        scale = self.scale(inside) if not far.any() and inside.sum() >= FEWEST else None
        how = f", where it is {scale.text}" if scale and self.is_rounding(scale.left) else ""
        return f"only {' and '.join(texts)} of shape {list(shape)}{how}"

    def _passes_outside(self, inside: torch.Tensor) -> bool:
        """The rest must be no worse than plain rounding, or the fault may only be smaller there."""
        rest, count = self._own.masked_fill(inside, 0), (self._errors.usable & ~inside).sum()
        plain = _power(rest) <= 1.5 * count + 3 * (2 * count) ** 0.5
        return bool(plain and rest.abs().max() <= WIDTH) and self._errors.worst(self._scatter, rest.float()) is None


def _power(errors: torch.Tensor) -> float:
    return errors.double().square().sum().item()


def _summed(values: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return values.double().sum(axes) if axes else values.double()


def _faulty(totals: torch.Tensor, counts: torch.Tensor, wrong: torch.Tensor) -> list[int]:
    """The indices that are too far off. Where they are many, the span from the first to the last."""
    found = ((totals > 4 * counts + 12) | (wrong & (totals > counts + 25))).nonzero().flatten().tolist()
    span = list(range(found[0], found[-1] + 1)) if found else []
    return span if 2 * len(found) > len(span) > _MOST_LISTED else found


def _axis_names(ndim: int, attends: bool) -> list[tuple[str, str]]:
    """What one index of each axis is called, and several."""
    names = [(f"index {{}} of axis {axis}", f"indices {{}} of axis {axis}") for axis in range(ndim)]
    words = {-1: "element"} if ndim == 1 else {-1: "column", -2: "row"} | ({1: "head"} if attends and ndim == 4 else {})
    for axis, word in words.items():
        names[axis] = f"{word} {{}}", f"{word}s {{}}"
    return names


def _listed(found: list[int], length: int, names: tuple[str, str]) -> str | None:
    one, several = names
    if 2 * len(found) > length:
        return None
    if len(found) == 1:
        return one.format(found[0]) + (" (the last)" if found[0] == length - 1 and length > _MOST_LISTED else "")
    if found[-1] - found[0] + 1 == len(found):
        if end := "last" if found[-1] == length - 1 else "first" if found[0] == 0 else "":
            return f"the {end} {len(found)} {several.replace(' {}', '')}"
        return several.format(f"{found[0]} to {found[-1]}")
    return several.format(", ".join(map(str, found))) if len(found) <= _MOST_LISTED else None
