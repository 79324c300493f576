"""How far rounding alone can move each element, measured by rerunning the oracle with jitter."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from opparity._aten.precision import inexact
from opparity._cases.observation import Slot
from opparity._reference.memory import Diverged
from opparity._reference.noise import Perturbation, all_finite
from opparity._reference.oracles import Oracle, Values

WIDTH = 10
"""How many envelopes an honest result may lie from the oracle."""
_FIRST_RERUNS, _MORE_RERUNS, _INNER_RERUNS, _MIRRORED_PAIRS = 6, 10, 8, 4
_LOUD = 10


class Envelope:
    """Each estimate is made on first use. An element that jitter leaves open has an infinite envelope."""

    def __init__(self, oracle: Oracle, slots: Sequence[Slot], seed: int) -> None:
        """Only the work behind `slots` is rerun, so a forward envelope does not pay for the backward pass."""
        self._oracle, self._seed = oracle, seed
        self._exact = {slot: oracle.values[slot] for slot in slots}
        self.diverged = False
        """Whether jitter alone changed the course of some rerun."""
        self._unjittered: dict[bool, Values | None] = {}

    @cached_property
    def first(self) -> Values:
        return self._spread(self._style(n, rounded=n % 2 == 1) for n in range(_FIRST_RERUNS))

    @cached_property
    def rough(self) -> Values:
        """With a glance inside fused operators. Enough to convict a result that is far outside it."""
        if not self._oracle.rounds:
            return self.first
        inner = self._spread(self._style(400 + n, inside=True) for n in range(2))
        return {slot: torch.maximum(first, inner[slot]) for slot, first in self.first.items()}

    @cached_property
    def full(self) -> Values:
        """With more reruns, the insides of fused operators, and jumps that lie just out of reach."""
        if not self._oracle.rounds:
            return self.first
        more = self._spread(self._style(100 + n, rounded=n % 2 == 1) for n in range(_MORE_RERUNS))
        inner = self._spread(self._style(200 + n, inside=True) for n in range(_INNER_RERUNS))
        jumps = self._jumps()
        share = _FIRST_RERUNS / (_FIRST_RERUNS + _MORE_RERUNS)
        pooled = {s: torch.hypot(first * share**0.5, more[s] * (1 - share) ** 0.5) for s, first in self.first.items()}
        return {slot: torch.maximum(pooled[slot], inner[slot]) + jumps[slot] * 1.5 / WIDTH for slot in pooled}

    @cached_property
    def range_error(self) -> Values:
        """How far overflow and underflow of intermediates move each element."""
        return self._spread(
            Perturbation(self._seed, limited=True, inside=inside, rounded=True) for inside in (False, True)
        )

    @cached_property
    def coarse(self) -> Values:
        """How far each element moves if half-precision kernels do not widen their steps."""
        return self._spread(self._style(500 + n, inside=True, coarse=True) for n in range(_FIRST_RERUNS))

    @cached_property
    def drift(self) -> Values:
        """How far adding up every sum term by term moves each element."""
        return self._spread(Perturbation(self._seed, in_order=True, inside=inside) for inside in (False, True))

    def _style(self, number: int, gain: float = 1, **flags: bool) -> Perturbation:
        return Perturbation(self._seed * 1000 + number, gain, **flags)

    def _spread(self, styles: Iterable[Perturbation]) -> Values:
        norms = self._zeros()
        count = 0
        for style in styles:
            if (errors := self._errors(style)) is not None:
                count += 1
                norms = {slot: torch.hypot(norm, errors[slot].abs()) for slot, norm in norms.items()}
        return {slot: norm / max(count, 1) ** 0.5 for slot, norm in norms.items()}

    def _jumps(self) -> Values:
        """Loud jitter and its mirror image cancel where the function is smooth. What is left is a jump."""
        jumps = self._zeros()
        for number in range(300, 300 + _MIRRORED_PAIRS):
            up, down = (self._errors(self._style(number, gain)) for gain in (_LOUD, -_LOUD))
            if up is not None and down is not None:
                even = {slot: (up[slot] + down[slot]).abs().nan_to_num(torch.inf, torch.inf) for slot in jumps}
                jumps = {slot: torch.maximum(jump, even[slot]) for slot, jump in jumps.items()}
        return jumps

    def _zeros(self) -> Values:
        return {slot: torch.zeros(value.shape, dtype=torch.float64) for slot, value in self._exact.items()}

    def _errors(self, style: Perturbation) -> Values | None:
        if self._oracle.rounds or style.limited:
            return self._rerun(style)
        if style.rounded not in self._unjittered:
            self._unjittered[style.rounded] = self._rerun(Perturbation(gain=1, rounded=style.rounded))
        return self._unjittered[style.rounded]

    def _rerun(self, style: Perturbation) -> Values | None:
        exact = self._exact
        try:
            values = self._oracle.rerun(style, list(exact))
        except Diverged:
            values = {}
        if any(slot not in values or values[slot].shape != exact[slot].shape for slot in exact):
            self.diverged |= abs(style.gain) == 1
            return None
        return {slot: _error(values[slot], exact[slot]) for slot in exact}


def _error(value: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    if not inexact(exact.dtype):
        return torch.zeros(exact.shape, dtype=torch.float64).masked_fill(value != exact, torch.inf)
    error = value - exact
    if all_finite(error):
        return error
    same = (value == exact) | (value.isnan() & exact.isnan())
    return error.masked_fill(~error.isfinite(), torch.inf).masked_fill(same, 0)
