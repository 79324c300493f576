"""Finite differences in float64: a second opinion on a gradient that has no other reference."""

import cmath
from collections.abc import Mapping
from typing import NamedTuple

import torch

from opparity._cases.observation import Slot
from opparity._judge.evidence import Slope
from opparity._reference.memory import Diverged
from opparity._reference.oracles import Oracle

_STEP = 1e-6
_AGREEMENT = 1e-4
_MOST_PROBES = 40


class _Quotient(NamedTuple):
    value: float
    uncertainty: float
    """Large at a kink or a jump, where the two sides disagree."""


class Differences:
    """Compares one input's gradient with the slope along random directions.

    One direction tests every element at once. A direction that disagrees, or that crosses a kink, is halved
    until a single element is left.
    """

    def __init__(
        self, oracle: Oracle, slot: Slot, point: torch.Tensor, cotangents: Mapping[Slot, torch.Tensor], seed: int
    ) -> None:
        self._oracle, self._name, self._cotangents = oracle, slot.name, cotangents
        self._gradient = oracle.values[slot].flatten()
        self._shape, self._poles = point.shape, oracle.facts(slot).poles
        generator = torch.Generator().manual_seed(seed)
        size = point.flatten().to(self._gradient.dtype).abs()
        scale = size.masked_fill(size == 0, 0.01).clamp(max=1)
        signs = torch.randn(size.shape, dtype=self._gradient.dtype, generator=generator).sgn()
        self._direction = signs * scale * (1 + torch.rand(size.shape, generator=generator, dtype=torch.float64))

    def disagreement(self) -> Slope | None:
        pending = [(0, len(self._gradient))] if len(self._gradient) else []
        try:
            for _ in range(_MOST_PROBES):
                if not pending:
                    break
                start, end = pending.pop()
                if self._agrees(start, end):
                    continue
                if end - start > 1:
                    middle = (start + end) // 2
                    pending += [(middle, end), (start, middle)]
                elif found := self._element(start):
                    return found
        except Diverged:
            pass
        return None

    def _agrees(self, start: int, end: int) -> bool:
        direction = torch.zeros_like(self._direction)
        direction[start:end] = self._direction[start:end]
        terms = (self._gradient[start:end].conj() * direction[start:end]).real
        slope = self._slope(direction, _STEP)
        tolerance = _AGREEMENT * terms.norm().item() + min(slope.uncertainty, self._noise / _STEP)
        return abs(slope.value - terms.sum().item()) <= tolerance

    def _element(self, position: int) -> Slope | None:
        """A result only if three step sizes, on both sides, agree with each other and not with the gradient."""
        expected, allowed = 0j, 0.0
        length = abs(self._direction[position].item())
        for axis in (1, 1j) if self._gradient.is_complex() else (1,):
            direction = torch.zeros_like(self._direction)
            direction[position] = torch.tensor(axis * length, dtype=direction.dtype)
            slopes = [self._slope(direction, _STEP * factor) for factor in (1, 13, 170)]
            scatter = max(abs(slope.value - slopes[0].value) for slope in slopes)
            allowed += (3 * scatter + 3 * max(slope.uncertainty for slope in slopes) + self._noise / _STEP) / length
            expected += axis * slopes[0].value / length
        got = self._gradient[position].item()
        # Near a singular matrix, the steepest element tells how much every other is amplified.
        steepness = self._gradient.abs().nan_to_num(0, 0, 0).max().item() if self._poles else abs(got)
        if cmath.isfinite(got) and steepness * length * _STEP > 1:
            # So steep that the step may have crossed a pole.
            return None
        size = max(abs(expected), self._gradient.abs().nan_to_num(0, 0, 0).median().item())
        if not allowed <= 0.05 * max(size, min(abs(got), 1) if cmath.isfinite(got) else 0):
            return None
        allowed += _AGREEMENT * 10 * size
        if abs(got - expected) <= allowed:
            return None
        index = tuple(int(i) for i in torch.unravel_index(torch.tensor(position), self._shape)) if self._shape else ()
        return Slope(index, got, expected if isinstance(got, complex) else expected.real, allowed)

    def _slope(self, direction: torch.Tensor, step: float) -> _Quotient:
        ahead, behind = (self._change(direction.view(self._shape) * signed) / signed for signed in (step, -step))
        return _Quotient((ahead + behind) / 2, abs(ahead - behind) + self._noise / step)

    def _change(self, step: torch.Tensor) -> float:
        moved = self._oracle.nudged(self._name, step, list(self._cotangents))
        changes = (
            (moved[slot] - self._oracle.values[slot]) * weights.conj() for slot, weights in self._cotangents.items()
        )
        return sum(change.real.sum().item() for change in changes)

    @property
    def _noise(self) -> float:
        """The rounding error of one evaluation in float64."""
        return 1e-14 * sum(
            ((self._oracle.values[s].abs() + 1) * w.abs()).norm().item() for s, w in self._cotangents.items()
        )
