"""How far rounding alone can move each element, measured by rerunning the oracle with jitter."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch

from opparity._aten.precision import all_finite, differs, inexact
from opparity._cases.observation import Slot
from opparity._core.errors import out_of_memory
from opparity._judge.evidence import WIDTH, Scatter, Tier, Values
from opparity._reference.memory import Diverged
from opparity._reference.noise import Perturbation
from opparity._reference.oracles import Oracle

_FIRST_RERUNS, _MORE_RERUNS, _FIRST_INNER_RERUNS, _INNER_RERUNS, _MIRRORED_PAIRS, _SCALAR_RERUNS = 6, 10, 2, 8, 4, 4
_EARLY_STOPS, _TAIL_RERUNS = (2, 3, 4), 4
_LOUD = 10
_LEGAL_MARGIN = 1.5
"""An element may lie this many times as far off as it does in a legal run."""
_OTHER_ORDERS = 2.5
"""A sum in another order may drift this many times as far as the one that was tried."""


class _Runs:
    """The errors of some reruns, summed up element by element."""

    def __init__(self, exact: Values) -> None:
        self.norms = {slot: torch.zeros((), dtype=torch.float64).expand(value.shape) for slot, value in exact.items()}
        self.largest, self._counts = dict(self.norms), Counter[Slot]()
        self.kept: dict[Slot, list[torch.Tensor]] = defaultdict(list)
        """To three digits, since the judge may ask how they are distributed."""

    def add(self, runs: Iterable[Values], keep: bool = True) -> "_Runs":
        for errors in runs:
            self._counts.update(errors.keys())
            for slot, error in errors.items():
                size = error.abs()
                self.norms[slot] = torch.hypot(self.norms[slot], size)
                if keep:
                    self.largest[slot] = torch.maximum(self.largest[slot], size)
                    self.kept[slot] += [] if error.is_complex() else [error.bfloat16()]
        return self

    def rms(self, slot: Slot) -> torch.Tensor:
        return self.norms[slot] / max(self._counts[slot], 1) ** 0.5


class Envelope:
    """Each estimate is made on first use. An element that jitter leaves open has an infinite envelope."""

    def __init__(self, oracle: Oracle, slots: Sequence[Slot], seed: int) -> None:
        """Only the work behind `slots` is rerun, so a forward envelope does not pay for the backward pass."""
        self._oracle, self._seed = oracle, seed
        self._exact = {slot: oracle.values[slot] for slot in slots}
        self._diverged: set[Slot] = set()
        self._made = dict.fromkeys(self._exact, 0)
        """How many of the first reruns each value has had."""
        self._settled: set[Slot] = set()
        """The values that have needed only their tails, and are not rerun for the sake of others."""
        self._kept: dict[Perturbation, Values] = {}
        self._plain, self._inner, self._legal = (_Runs(self._exact) for _ in range(3))
        self._counts: dict[tuple[Slot, Tier], tuple[int, int]] = {}
        """How many inner and legal runs each estimate rests on."""

    @cached_property
    def quick(self) -> Values:
        self._settled.clear()
        self._rerun_up_to(_FIRST_RERUNS)
        return {slot: self._plain.rms(slot) for slot in self._exact}

    def at_least(self, slot: Slot) -> Iterator[torch.Tensor]:
        """Rising lower bounds on the quick estimate.

        The reruns that are still to come count as if they moved nothing, or as if only the last operators rounded.
        """
        tails: list[torch.Tensor] = []
        for error in () if self._made[slot] else self._tail_errors(slot):
            tails.append(torch.hypot(tails[-1], error.abs()) if tails else error.abs())
            self._settled.add(slot)
            yield tails[-1] / _FIRST_RERUNS**0.5
        self._settled.discard(slot)
        for count in _EARLY_STOPS:
            if self._made[slot] <= count:
                self._rerun_up_to(count)
                norm = self._plain.norms[slot]
                yield (torch.hypot(norm, tails[: _FIRST_RERUNS - count][-1]) if tails else norm) / _FIRST_RERUNS**0.5

    def _tail_errors(self, slot: Slot) -> Iterator[torch.Tensor]:
        """They stand in for the last of the first reruns, and have their styles."""
        with contextlib.suppress(Diverged):
            for number in reversed(range(_FIRST_RERUNS)[-_TAIL_RERUNS:]):
                style = self._style(number, rounded=number % 2 == 1)
                if (value := self._oracle.rerun_of_tail(style, slot)) is None:
                    return
                yield _error(value, self._exact[slot])

    def _rerun_up_to(self, count: int) -> None:
        for number in range(count):
            if due := [slot for slot, made in self._made.items() if made == number and slot not in self._settled]:
                self._plain.add([self._jitter(number, rounded=number % 2 == 1, slots=due)], keep=False)
                self._made |= dict.fromkeys(due, number + 1)

    @cached_property
    def with_internals(self) -> Values:
        """With a glance inside operators, and the other legal ways to round. Enough to convict a result far outside."""
        if not (self.quick and self._oracle.rounds):
            return self.quick
        self._inner.add(self._jitter(200 + n, inside=True) for n in range(_FIRST_INNER_RERUNS))
        self._legal.add(self._other_ways())
        return self._estimate("with_internals")

    @cached_property
    def thorough(self) -> Values:
        """With more reruns of both kinds, and the jumps that lie just out of their reach."""
        if not (self.with_internals and self._oracle.rounds):
            return self.quick
        self._plain.add((self._jitter(100 + n, rounded=n % 2 == 1) for n in range(_MORE_RERUNS)), keep=False)
        self._inner.add(self._jitter(200 + n, inside=True) for n in range(_FIRST_INNER_RERUNS, _INNER_RERUNS))
        self._legal.add(self._jumps())
        return self._estimate("thorough")

    def scatter(self, slot: Slot, tier: Tier) -> Scatter:
        spread = getattr(self, tier)[slot]
        inner, legal = self._counts.get((slot, tier), (0, 0))
        return Scatter.of(self._inner.kept[slot][:inner], self._legal.kept[slot][:legal], spread)

    def diverges(self, slot: Slot) -> bool:
        """Whether jitter alone changes the course of the work behind this value, such as a shape."""
        return slot in self.thorough and slot in self._diverged

    def rerun(self, style: Perturbation, keep: bool = False, slots: Sequence[Slot] = ()) -> Values:
        """The values whose work takes the recorded course, of these slots or of all. Only a rerun of all is kept."""
        slots = slots or list(self._exact)
        if style in self._kept:
            return {slot: value for slot, value in self._kept[style].items() if slot in slots}
        values = self._attempt(style, slots)
        if not values and len(slots) > 1:
            values = {slot: run[slot] for slot in slots if (run := self._attempt(style, [slot]))}
        if abs(style.gain) == 1:
            self._diverged |= set(slots) - values.keys()
        return self._kept.setdefault(style, values) if keep and len(slots) == len(self._exact) else values

    def _attempt(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        try:
            values = self._oracle.rerun(style, slots)
        except Diverged as error:
            if out_of_memory(error):
                raise
            return {}
        return {
            slot: values[slot] for slot in slots if slot in values and values[slot].shape == self._exact[slot].shape
        }

    def _estimate(self, tier: Tier) -> Values:
        plain, inner, legal = self._plain, self._inner, self._legal
        self._counts |= {(slot, tier): (len(inner.kept[slot]), len(legal.kept[slot])) for slot in self._exact}
        return {
            slot: torch.maximum(plain.rms(slot), inner.rms(slot)) + legal.largest[slot] * (_LEGAL_MARGIN / WIDTH)
            for slot in self._exact
        }

    def _other_ways(self) -> Iterator[Values]:
        """Honest roundings that go the same way in many steps or elements, which jitter does not."""
        oracle, seed = self._oracle, self._seed
        if oracle.narrow:
            yield self._errors(Perturbation(seed, inside=True, rounded=True, stepwise=True))
        for inside in (False, True) if any(map(oracle.drifts, self._exact)) else ():
            errors = self._errors(Perturbation(seed, in_order=True, inside=inside))
            yield {slot: error * _OTHER_ORDERS for slot, error in errors.items()}
        for number in range(_SCALAR_RERUNS if oracle.scalar_error else 0):
            yield self._errors(Perturbation(number, scalars=oracle.scalar_error))

    def _jumps(self) -> Iterator[Values]:
        """Loud jitter and its mirror image cancel where the function is smooth. What is left is a jump."""
        for number in range(300, 300 + _MIRRORED_PAIRS):
            up, down = (self._jitter(number, gain, inside=self._oracle.narrow) for gain in (_LOUD, -_LOUD))
            yield {slot: up[slot] + down[slot] for slot in up.keys() & down.keys()}

    def _jitter(
        self, number: int, gain: float = 1, rounded: bool = False, inside: bool = False, slots: Sequence[Slot] = ()
    ) -> Values:
        if self._oracle.rounds:
            return self._errors(self._style(number, gain, rounded, inside), slots=slots)
        # Where nothing rounds, all reruns of a kind are the same.
        return self._errors(Perturbation(gain=1, rounded=rounded), keep=True, slots=slots)

    def _style(self, number: int, gain: float = 1, rounded: bool = False, inside: bool = False) -> Perturbation:
        return Perturbation(self._seed * 1000 + number, gain, rounded, inside)

    def _errors(self, style: Perturbation, keep: bool = False, slots: Sequence[Slot] = ()) -> Values:
        return {slot: _error(value, self._exact[slot]) for slot, value in self.rerun(style, keep, slots).items()}


def _error(value: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    if not inexact(exact.dtype):
        return torch.zeros(exact.shape, dtype=torch.float64).masked_fill(value != exact, torch.inf)
    error = value - exact
    if all_finite(error):
        return error
    return error.masked_fill(~error.isfinite(), torch.inf).where(differs(value, exact), 0)
