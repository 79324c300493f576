"""Takes from the wrong elements of a value those that some rule accounts for. What is left is the subject's fault."""

from collections.abc import Iterator

import torch

from opparity._aten.precision import inexact, rms
from opparity._cases.observation import Slot
from opparity._judge.comparison import Comparison
from opparity._judge.evidence import WIDTH, Evidence, Excuse, Facts
from opparity._judge.rules import RULES

_MARGIN, _ISOLATED = 2, 2
_BLIND_MARGIN = 16
"""For steps that jitter cannot reach: arithmetic in Python, the passes of an FFT, and a kernel's insides in eager.

When eager is not on trial, its own error stands for those insides.
"""


def _is_blind(c: Comparison, facts: Facts) -> bool:
    return c.eager is None or facts.reads_numbers or facts.transforms


def outright(c: Comparison, spread: torch.Tensor, facts: Facts) -> torch.Tensor:
    """The error beyond which an element is no near miss."""
    allowed = c.allowed(spread)
    return c.small_error().clamp(_MARGIN * allowed, (_BLIND_MARGIN if _is_blind(c, facts) else _MARGIN) * allowed)


class Excusing:
    def __init__(self, slot: Slot, c: Comparison, spread: torch.Tensor, evidence: Evidence) -> None:
        self._slot, self._c, self._evidence, self._facts = slot, c, evidence, evidence.facts(slot)
        self._allowed = c.allowed(spread)
        self._eager_off = ~c.eager_within(spread)
        self._range: Excuse | None = None
        self.left = ~(c.error <= self._allowed)
        """The wrong elements that no rule accounts for."""
        self.used: dict[str, torch.Tensor] = {}
        """By rule, the elements that it was the first to account for."""
        blatant = ~c.got.isfinite() & ~self._eager_off & (c.eager is not None and c.eager.isfinite())
        for name, covered in self._candidates():
            # A golden may name a rule that has since been withdrawn.
            if rule := RULES.get(name):
                non_finite = rule.non_finite or (rule.selects and not evidence.finite_inputs)
                covered = covered & self.left & (non_finite or ~blatant)
                covered &= self._eager_off if rule.if_eager_is_off and c.eager is not None else True
                if covered.any():
                    self.used[name] = covered | self.used.get(name, False)
                    self.left = self.left & ~covered
            if not self.left.any():
                break

    @property
    def scale(self) -> float:
        """A zero in a spectrum is a difference of the whole row, and one in a second derivative of the first."""
        related = [self._c.expected] if self._c.dtype.is_complex or self._facts.transforms else []
        if self._slot.kind == "second":
            related += [values for slot, values in self._evidence.values.items() if slot.kind == "gradient"]
        return max((rms(values).sum().item() for values in related), default=0)

    @property
    def out_of_range(self) -> bool:
        """Whether what is left is just what an intermediate that overflows or underflows would give."""
        c, excuse = self._c, self._range
        if excuse is None or not (inexact(c.dtype) and self._evidence.finite_inputs):
            return False
        far = ~c.got.isfinite() | (c.error >= torch.maximum(excuse.below, excuse.above) / 2.2)
        return bool((excuse.covers(c.got, c.expected, self._allowed) & far)[self.left].all())

    def _candidates(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The evidence's excuses, and then the few rules that read the subject's values."""
        c, slot, allowed, evidence = self._c, self._slot, self._allowed, self._evidence
        derivative = slot.kind in ("gradient", "second")
        if derivative:
            # Once a gradient overflows, its terms may meet as infinities. It must only not look like a number.
            overflowed = ~(c.expected.to(c.dtype).isfinite() | c.got.isfinite())
            yield "no-derivative", overflowed | ~(c.expected.isfinite() & evidence.input(slot.name).isfinite())
        explained = torch.zeros_like(self.left)
        for excuse in evidence.excuses(slot):
            self._range = excuse if excuse.rule == "range" else self._range
            if excuse.touched[self.left].any():
                yield excuse.rule, excuse.covers(c.got, c.expected, allowed)
                explained |= c.eager is not None and excuse.covers(c.eager, c.expected, allowed)
        if c.eager is not None:
            yield (
                "eager-wrong",
                self._eager_off & (~explained & self._as_wrong_as_eager() | self._follows_eager(c.eager)),
            )
        if not inexact(c.dtype):
            return
        yield "no-oracle", self._without_oracle()
        # Beside a pole the error has no bound, so an envelope that is as large as the result is no bound either.
        yield "pole", (c.got.isinf() | self._facts.poles) & (allowed > 1 + c.expected.abs() / 2)
        small = c.is_small(self.scale)
        if slot.kind == "second":
            yield "second-derivative", small
        yield "near-miss", self._near_miss(bool(small[self.left].all()))
        if derivative and c.eager is not None:
            yield "wrong-gradient", torch.tensor(self._closer_to_the_slope())

    def _as_wrong_as_eager(self) -> torch.Tensor:
        """An error that is far larger than eager's is not the same fault."""
        return self._c.error <= self._allowed + WIDTH * self._c.eager_error

    def _follows_eager(self, eager: torch.Tensor) -> torch.Tensor:
        """Where a known cause has moved eager, the subject may land near the same place."""
        c = self._c
        if not inexact(c.dtype):
            return c.got == eager
        both = ~c.got.isfinite() & ~eager.isfinite() & (c.got != -eager)
        return both | ((c.got - eager).abs() <= c.eager_error / 2).logical_and(eager.isfinite())

    def _without_oracle(self) -> torch.Tensor:
        c, evidence = self._c, self._evidence
        # From finite inputs, a NaN may only mean that float64 overflowed as well, and an infinity that it hit a pole.
        unsure = c.expected.isnan() & (evidence.finite_inputs and evidence.extreme_inputs)
        unsure |= ~c.expected.isfinite() & (evidence.finite_inputs and self._facts.poles)
        if c.eager is not None:
            return unsure
        # With eager on trial, the oracle is the same code in a wider type. That does not say where a narrower kernel
        # should make a NaN, nor whether a result that overflows anyway should be one.
        size = c.expected.abs()
        at_the_limit = (size > 0.98 * torch.finfo(c.dtype).max) & (size.isfinite() | evidence.finite_inputs)
        unsure |= ~c.got.isfinite() & (at_the_limit | ((self._allowed > size) & evidence.extreme_inputs))
        return unsure | (c.expected.isnan() & (not any(evidence.input(name).isnan().any() for name in evidence.inputs)))

    def _near_miss(self, small: bool) -> torch.Tensor:
        """Over a sweep, some element is bound to fall in the tail. A fault that is this close shows in many."""
        c = self._c
        isolated = self.left.sum() <= max(_ISOLATED, self.left.numel() / 100)
        margin = _BLIND_MARGIN if small and _is_blind(c, self._facts) else _MARGIN
        return (small | isolated) & (c.error <= margin * self._allowed)[self.left].all()

    def _closer_to_the_slope(self) -> bool:
        if (found := self._evidence.slope(self._slot)) is None:
            return False
        gap = abs(found.gradient - found.slope)
        # A tenth of a finite gap leaves room for a subject that rounds to half precision.
        room = (gap if gap < torch.inf else abs(found.slope)) / 10
        return abs(self._c.got[found.position].item() - found.slope) <= found.uncertainty + room
