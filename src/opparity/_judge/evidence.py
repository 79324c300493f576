"""What the judge knows about one case, whether a live reference works it out or a golden holds it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from opparity._aten.precision import differs, inexact
from opparity._cases.observation import Slot
from opparity._cases.values import extreme

Values = dict[Slot, torch.Tensor]
Tier = Literal["quick", "with_internals", "thorough"]
"""Estimates of the envelope, the cheapest first."""
WIDTH = 10
"""How many envelopes an honest result may lie from the oracle."""
FEWEST = 8
"""The elements that it takes to test how errors are distributed."""
_STEPS = 16
_NAN, _INF, _MINUS_INF, ANY_NON_FINITE = 1, 2, 4, 7
_OWN_ROUNDING = 1.05
_LEAST_REACH = torch.finfo(torch.float64).tiny
"""A reach of zero excuses nothing, and a run may give 0 in place of a NaN."""


class Excuse(NamedTuple):
    """What else each element of one value may be, and by which rule."""

    rule: str
    below: torch.Tensor
    above: torch.Tensor
    """The further error that a finite element may have on either side. Infinity is no opinion.

    Where the exact value is not finite, they are measured from zero.
    """
    non_finite: torch.Tensor
    """Bits for the values NaN, infinity and minus infinity."""
    keeps_total: bool = False
    """The rule moves amounts between elements, so their sum must stay."""
    nans: tuple[int, int] | None = None
    """The rule moves NaNs between elements, and this is the fewest and the most that there may be."""

    @classmethod
    def within(cls, rule: str, allowance: torch.Tensor) -> "Excuse":
        return cls(rule, allowance, allowance, torch.zeros(allowance.shape, dtype=torch.uint8))

    @classmethod
    def anything(cls, rule: str, where: torch.Tensor) -> "Excuse":
        allowance = torch.zeros(where.shape, dtype=torch.float64).masked_fill(where, torch.inf)
        return cls(rule, allowance, allowance, where.to(torch.uint8) * ANY_NON_FINITE)

    @classmethod
    def up_to(cls, rule: str, exact: torch.Tensor, runs: Iterable[torch.Tensor]) -> "Excuse":
        """From the exact value to those of other legal runs, and the non-finite values that they give."""
        below, above, bits = cls.within(rule, torch.zeros(exact.shape, dtype=torch.float64))[1:4]
        origin = _origin(exact)
        for run in runs:
            if not (moved := differs(run, exact)).any():
                continue
            finite = moved & run.isfinite()
            size = (run - origin).abs().clamp(min=_LEAST_REACH) if inexact(exact.dtype) else moved * torch.inf
            size = (size * _OWN_ROUNDING).where(finite, 0)
            real = exact.is_floating_point()
            below = torch.maximum(below, size.masked_fill(run > origin, 0) if real else size)
            above = torch.maximum(above, size.masked_fill(run < origin, 0) if real else size)
            bits = bits | bits_of(run) * moved
        return cls(rule, below, above, bits)

    @property
    def touched(self) -> torch.Tensor:
        return (self.below > 0) | (self.above > 0) | (self.non_finite > 0)

    def covers(self, values: torch.Tensor, exact: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        """The elements of `values` that it accounts for, given the error that rounding explains."""
        if not inexact(exact.dtype):
            return self.above > 0
        error = values - _origin(exact)
        reach = self.above if exact.is_complex() else torch.where(error < 0, self.below, self.above)
        close = (reach > 0) & (reach.isinf() | (error.abs() <= allowed + reach))
        if self.keeps_total and error[self.touched].sum().abs() > allowed[self.touched].sum():
            return torch.zeros_like(close)
        if self.nans and not self.nans[0] <= values.isnan().sum() <= self.nans[1]:
            return torch.zeros_like(close)
        return torch.where(values.isfinite(), close, bits_of(values) & self.non_finite > 0)


def _origin(exact: torch.Tensor) -> torch.Tensor:
    return exact.where(exact.isfinite(), 0) if inexact(exact.dtype) else exact


def bits_of(values: torch.Tensor) -> torch.Tensor:
    if not values.is_floating_point():
        return (~values.isfinite()).to(torch.uint8) * ANY_NON_FINITE
    return values.isnan().byte() * _NAN + values.isposinf().byte() * _INF + values.isneginf().byte() * _MINUS_INF


class Scatter(NamedTuple):
    """The errors of some runs of one value, which show how its elements err together.

    Each is a stack of runs in int8, in sixteenths of the envelope.
    """

    jittered: torch.Tensor
    legal: torch.Tensor
    """Runs that an honest subject could give as they are."""

    @classmethod
    def of(cls, jittered: Sequence[torch.Tensor], legal: Sequence[torch.Tensor], spread: torch.Tensor) -> "Scatter":
        def stack(runs: Sequence[torch.Tensor]) -> torch.Tensor:
            steps = ((run / spread * _STEPS).nan_to_num(0, 0, 0).round().clamp(-127, 127).char() for run in runs)
            return torch.stack([torch.zeros(spread.shape, dtype=torch.int8), *(run for run in steps if run.any())])[1:]

        return cls(stack(jittered), stack(legal))

    @staticmethod
    def errors(runs: torch.Tensor, spread: torch.Tensor) -> Iterator[torch.Tensor]:
        return (run * (spread / _STEPS) for run in runs)


class Facts(NamedTuple):
    """About the operators that one value depends on."""

    accumulates: bool = True
    """The order of their steps may decide between NaN and infinity."""
    normalises: bool = True
    """They take running means or factorise, which honestly turns an infinity into NaN."""
    poles: bool = False
    transforms: bool = False
    reads_numbers: bool = False
    """The reference computes in Python on numbers from `.item()`, which jitter cannot reach."""
    attends: bool = False
    """One of them is attention, so the second of four axes holds heads."""


class Slope(NamedTuple):
    """An element at which the reference's own gradient is not the slope of its outputs."""

    position: tuple[int, ...]
    gradient: complex
    slope: complex
    uncertainty: float


class Evidence(ABC):
    inputs: Mapping[str, torch.Tensor]
    """What the reference was given."""

    @property
    @abstractmethod
    def values(self) -> Values:
        """The oracle: the reference's results in float64."""

    @property
    @abstractmethod
    def weakness(self) -> str | None:
        """Why this evidence is milder than the full one."""

    @abstractmethod
    def facts(self, slot: Slot) -> Facts: ...

    @abstractmethod
    def spread(self, slot: Slot, tier: Tier) -> torch.Tensor:
        """The envelope: how far rounding alone moves each element. It is infinite where rounding decides an integer."""

    def least_spreads(self, slot: Slot) -> Iterable[torch.Tensor]:
        """Lower bounds on the quick envelope that cost less than it does, the cheapest first."""
        return ()

    @abstractmethod
    def scatter(self, slot: Slot, tier: Tier) -> Scatter | None:
        """The runs behind that envelope, if they were kept."""

    def suspects(self, slot: Slot) -> Iterable[tuple[str, torch.Tensor]]:
        """The value as some common faults would make it, each with its description. They never decide a verdict."""
        return ()

    @abstractmethod
    def excuses(self, slot: Slot) -> Iterable[Excuse]:
        """Those that PyTorch leaves open first, and then the cheapest."""

    @abstractmethod
    def slope(self, slot: Slot) -> Slope | None:
        """For a gradient of PyTorch's own operator. A user's reference may be meant not to be the derivative."""

    @cached_property
    def extreme_inputs(self) -> bool:
        return any(extreme(values) for values in self.inputs.values())

    @cached_property
    def finite_inputs(self) -> bool:
        return not any(bits_of(self.input(name)).any() for name in self.inputs)

    def input(self, name: str) -> torch.Tensor:
        """In a dtype that has every operator, which float8 lacks."""
        values = self.inputs[name]
        return values.float() if values.is_floating_point() and values.itemsize == 1 else values
