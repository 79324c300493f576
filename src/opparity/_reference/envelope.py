"""How far rounding alone can move each element, measured by rerunning the oracle with jitter."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from opparity._aten.precision import all_finite, differs, inexact
from opparity._cases.observation import Slot
from opparity._judge.evidence import WIDTH, Values
from opparity._reference.memory import Diverged
from opparity._reference.noise import Perturbation
from opparity._reference.oracles import Oracle

_FIRST_RERUNS, _MORE_RERUNS, _INNER_RERUNS, _MIRRORED_PAIRS = 6, 10, 8, 4
_LOUD = 10


class Envelope:
    """Each estimate is made on first use. An element that jitter leaves open has an infinite envelope."""

    def __init__(self, oracle: Oracle, slots: Sequence[Slot], seed: int) -> None:
        """Only the work behind `slots` is rerun, so a forward envelope does not pay for the backward pass."""
        self._oracle, self._seed = oracle, seed
        self._exact = {slot: oracle.values[slot] for slot in slots}
        self._diverged: set[Slot] = set()
        self._kept: dict[Perturbation, Values] = {}

    @cached_property
    def quick(self) -> Values:
        return self._spread(self._style(n, rounded=n % 2 == 1) for n in range(_FIRST_RERUNS))

    @cached_property
    def with_internals(self) -> Values:
        """With a glance inside fused operators. Enough to convict a result that is far outside it."""
        if not self._oracle.rounds:
            return self.quick
        inner = self._spread(self._style(400 + n, inside=True) for n in range(2))
        return {slot: torch.maximum(first, inner[slot]) for slot, first in self.quick.items()}

    @cached_property
    def thorough(self) -> Values:
        """With more reruns, the insides of fused operators, and jumps that lie just out of reach."""
        if not self._oracle.rounds:
            return self.quick
        more = self._spread(self._style(100 + n, rounded=n % 2 == 1) for n in range(_MORE_RERUNS))
        inner = self._spread(self._style(200 + n, inside=True) for n in range(_INNER_RERUNS))
        jumps = self._jumps()
        share = _FIRST_RERUNS / (_FIRST_RERUNS + _MORE_RERUNS)
        pooled = {s: torch.hypot(first * share**0.5, more[s] * (1 - share) ** 0.5) for s, first in self.quick.items()}
        return {slot: torch.maximum(pooled[slot], inner[slot]) + jumps[slot] * 1.5 / WIDTH for slot in pooled}

    @cached_property
    def half_precision(self) -> Values:
        """How far each element moves if half-precision kernels do not widen their steps."""
        return self._spread(self._style(500 + n, inside=True, coarse=True) for n in range(_FIRST_RERUNS))

    @cached_property
    def drift(self) -> Values:
        """How far adding up every sum term by term moves each element."""
        return self._spread(Perturbation(self._seed, in_order=True, inside=inside) for inside in (False, True))

    def diverges(self, slot: Slot) -> bool:
        """Whether jitter alone changes the course of the work behind this value, such as a shape."""
        return slot in self.thorough and slot in self._diverged

    def rerun(self, style: Perturbation, keep: bool = False) -> Values:
        """The values whose work takes the recorded course."""
        if style in self._kept:
            return self._kept[style]
        values = self._attempt(style, list(self._exact))
        if not values and len(self._exact) > 1:
            values = {slot: run[slot] for slot in self._exact if (run := self._attempt(style, [slot]))}
        if abs(style.gain) == 1:
            self._diverged |= self._exact.keys() - values.keys()
        return self._kept.setdefault(style, values) if keep else values

    def _attempt(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        try:
            values = self._oracle.rerun(style, slots)
        except Diverged:
            return {}
        return {
            slot: values[slot] for slot in slots if slot in values and values[slot].shape == self._exact[slot].shape
        }

    def _style(self, number: int, gain: float = 1, **flags: bool) -> Perturbation:
        return Perturbation(self._seed * 1000 + number, gain, **flags)

    def _spread(self, styles: Iterable[Perturbation]) -> Values:
        norms, counts = self._zeros(), Counter[Slot]()
        for style in styles:
            errors = self._errors(style)
            counts.update(errors.keys())
            norms |= {slot: torch.hypot(norms[slot], error.abs()) for slot, error in errors.items()}
        return {slot: norm / max(counts[slot], 1) ** 0.5 for slot, norm in norms.items()}

    def _jumps(self) -> Values:
        """Loud jitter and its mirror image cancel where the function is smooth. What is left is a jump."""
        jumps = self._zeros()
        for number in range(300, 300 + _MIRRORED_PAIRS):
            up, down = (self._errors(self._style(number, gain)) for gain in (_LOUD, -_LOUD))
            for slot in up.keys() & down.keys():
                jumps[slot] = torch.maximum(jumps[slot], (up[slot] + down[slot]).abs().nan_to_num(torch.inf, torch.inf))
        return jumps

    def _zeros(self) -> Values:
        return {slot: torch.zeros(value.shape, dtype=torch.float64) for slot, value in self._exact.items()}

    def _errors(self, style: Perturbation) -> Values:
        """Where nothing rounds, all reruns of a kind are the same."""
        rounds = self._oracle.rounds
        values = self.rerun(style) if rounds else self.rerun(Perturbation(gain=1, rounded=style.rounded), keep=True)
        return {slot: _error(value, self._exact[slot]) for slot, value in values.items()}


def _error(value: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    if not inexact(exact.dtype):
        return torch.zeros(exact.shape, dtype=torch.float64).masked_fill(value != exact, torch.inf)
    error = value - exact
    if all_finite(error):
        return error
    return error.masked_fill(~error.isfinite(), torch.inf).where(differs(value, exact), 0)
