"""The perturbations that stand in for rounding."""

import functools
import random
from dataclasses import dataclass

import torch

from opparity._aten.precision import inexact

_WINDOW = 2**17
_ONE = torch.ones((), dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class Perturbation:
    """How one replay departs from exact arithmetic. The default is the oracle."""

    seed: int = 0
    gain: float = 0
    """Scales the jitter. The negative of a gain gives the mirror image of the same jitter."""
    rounded: bool = False
    """Python scalars and mixed operands are rounded to the operator's dtype first."""
    inside: bool = False
    """Operators also round inside: as their decompositions do, and to half precision if their results do."""
    limited: bool = False
    """Intermediates overflow and underflow as they would in working precision."""
    flushed: bool = False
    """Intermediates that would be subnormal are zero."""
    stepwise: bool = False
    """Every half-precision step and constant is really rounded, which swallows small terms as jitter does not."""
    scalars: float = 0
    """The relative error of Python scalars that were worked out from others."""
    in_order: bool = False
    """Sums are added up term by term in the accumulator's precision."""


class Noise:
    """Windows on one table of uniform numbers. Drawing fresh ones would take longer than most operators."""

    def __init__(self, style: Perturbation) -> None:
        self.gain, self._style = style.gain, style
        self.random = random.Random(style.seed)

    def relative(self, values: torch.Tensor, unit: float) -> torch.Tensor:
        if not (self.gain and unit and inexact(values.dtype)):
            return values
        amount = self.gain * min(unit, 0.5 / abs(self.gain))
        # Loud jitter must be the mirror image of its twin, which has other values.
        by_value = self._style.inside and abs(self.gain) == 1 and values.dtype == _ONE.dtype
        key = self.random.getrandbits(63) | 1 if by_value else None

        def factors(part: torch.Tensor) -> torch.Tensor:
            return torch.add(_ONE, self._uniform(part) if key is None else _by_value(part, key), alpha=amount)

        if values.numel() <= _WINDOW:
            return values * factors(values)
        source = values.contiguous()
        result = torch.empty_like(source) if source is values else source
        for part, out in zip(source.view(-1).split(_WINDOW), result.view(-1).split(_WINDOW), strict=True):
            torch.mul(part, factors(part), out=out)
        return result

    def absolute(self, values: torch.Tensor, amount: torch.Tensor | float) -> torch.Tensor:
        if not (self.gain and inexact(values.dtype)):
            return values
        return values.add(self._uniform(values) * amount, alpha=self.gain)

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        table, count = _table(like.dtype), like.numel()
        if count > _WINDOW:
            return torch.cat([self._uniform(table[:_WINDOW]) for _ in range(count // _WINDOW + 1)])[:count].view(
                like.shape
            )
        start = self.random.randrange(len(table) - _WINDOW)
        return table[start : start + count].view(like.shape)


def _by_value(values: torch.Tensor, key: int) -> torch.Tensor:
    """A hash of each magnitude, since equal values round alike."""
    return values.abs().view(torch.int64).mul_(key).double().mul_(2.0**-63)


@functools.cache
def _table(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        table = torch.empty(2 * _WINDOW, dtype=dtype, device="cpu")
        return table.uniform_(-1, 1, generator=torch.Generator().manual_seed(0))


def limit(values: torch.Tensor, dtype: torch.dtype, computed: bool = False) -> torch.Tensor:
    """Overflow to infinity and underflow to zero, without rounding anything in range.

    A `computed` value within a few roundings of the limit may land beyond it.
    """
    if not inexact(values.dtype):
        return values
    info = torch.finfo(dtype)
    ceiling = info.max * (1 - 2 * info.eps * computed)
    return torch.where(values.abs() > ceiling, values * torch.inf, flush(values, dtype))


def flush(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Underflow to zero. Vector units often flush the subnormals of float32 and wider, but not of narrower ranges."""
    if not inexact(values.dtype):
        return values
    info = torch.finfo(dtype)
    return values.masked_fill(values.abs() < (info.tiny * info.eps if info.tiny > 1e-30 else info.tiny), 0)
