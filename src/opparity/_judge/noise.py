"""The perturbations that stand in for rounding."""

from dataclasses import dataclass

import torch

from opparity._judge.precision import inexact


@dataclass(frozen=True)
class Style:
    """How one replay departs from exact arithmetic. The default is the oracle."""

    seed: int = 0
    gain: float = 0
    """Scales the jitter. The negative of a gain gives the mirror image of the same jitter."""
    rounded: bool = False
    """Python scalars and mixed operands are rounded to the operator's dtype first."""
    inside: bool = False
    """Fused operators also round inside, as their decompositions do."""
    limited: bool = False
    """Intermediates overflow and underflow as they would in working precision."""
    in_order: bool = False
    """Sums are added up term by term in the accumulator's precision."""


class Noise:
    def __init__(self, style: Style) -> None:
        self.gain = style.gain
        self.generator = torch.Generator().manual_seed(style.seed)

    def relative(self, values: torch.Tensor, unit: float) -> torch.Tensor:
        if not (self.gain and unit and inexact(values.dtype)):
            return values
        return values * self._uniform(values, min(unit, 0.5 / abs(self.gain))).add_(1)

    def absolute(self, values: torch.Tensor, amount: torch.Tensor | float) -> torch.Tensor:
        if not (self.gain and inexact(values.dtype)):
            return values
        return values + self._uniform(values, 1) * amount

    def _uniform(self, like: torch.Tensor, amount: float) -> torch.Tensor:
        values = torch.empty(like.shape, dtype=like.dtype).uniform_(-1, 1, generator=self.generator)
        return values.mul_(amount * self.gain)


def rms(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """The root mean square of the finite elements along some axes."""
    squares = values.abs().square().nan_to_num(0, 0, 0)
    axes = tuple(axis for axis in axes if -values.ndim <= axis < values.ndim)
    return (squares.mean(axes, keepdim=True) if axes else squares).sqrt()


def limit(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Overflow to infinity and underflow to zero, without rounding anything in range."""
    if not inexact(values.dtype):
        return values
    info, size = torch.finfo(dtype), values.abs()
    # float16 keeps its subnormals everywhere. Vector units often flush those of the wider types.
    floor = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    return torch.where(size > info.max, values * torch.inf, values.masked_fill(size < floor, 0))
