"""Value recipes: the kinds of numbers on which kernels go wrong."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

ORDINARY = ("normal", "normal", "wide", "positive")
HOSTILE = (
    *("nan", "huge", "ties"),
    *("inf", "small", "offset"),
    *("masked", "large", "negative"),
    *("exp_edge", "zeros", "spread"),
    *("special", "tiny", "singular"),
    *("limits", "near_one", "constant"),
)
"""In this order any three neighbours hold an extreme recipe and an ordinary-sized one."""
NON_FINITE = frozenset({"nan", "inf", "masked", "special"})
EXTREME = NON_FINITE | {"huge", "large", "tiny", "limits", "exp_edge", "spread", "offset", "small"}


class Range(NamedTuple):
    eps: float
    tiny: float
    max: float


@functools.cache
def range_of(dtype: torch.dtype) -> Range:
    """float64 keeps to the range of float32: there is no wider oracle to say what lies beyond its own."""
    info, single = torch.finfo(dtype), torch.finfo(torch.float32)
    return Range(info.eps, max(info.tiny, single.tiny), min(info.max, single.max))


class Dice(NamedTuple):
    """Seeded random tensors of one shape."""

    shape: tuple[int, ...]
    generator: torch.Generator
    precision: torch.dtype = torch.float32
    """Of the random digits. Drawing float64 is several times slower."""

    def digits(self) -> torch.Tensor:
        """Normal, in the precision that they are drawn in."""
        return torch.randn(self.shape, generator=self.generator, dtype=self.precision)

    def normal(self) -> torch.Tensor:
        return self.digits().double()

    def uniform(self, low: float = 0, high: float = 1) -> torch.Tensor:
        return torch.empty(self.shape, dtype=torch.float64).uniform_(low, high, generator=self.generator)

    def integers(self, low: int, high: int) -> torch.Tensor:
        return torch.randint(low, min(high + 1, 2**63 - 1), self.shape, generator=self.generator)

    def number(self) -> float:
        return torch.rand((), generator=self.generator, dtype=torch.float64).item()

    def one(self, count: int) -> int:
        return int(self.number() * count)

    def among(self, *options: float, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return _options(repr(options), options, dtype).take(self.integers(0, len(options) - 1))

    def magnitudes(self, low: float, high: float) -> torch.Tensor:
        """Both signs, log-uniform. Half the time all share one order of magnitude, so that none hides the rest.

        In a dtype as coarse as float8, `low` may lie above `high`, and then stands for both.
        """
        exponents = self.uniform(math.log(low), math.log(max(low, high)))
        if self.one(2):
            exponents = exponents.flatten()[0] - self.uniform()
        return exponents.exp() * self.among(1, -1)

    def sprinkle(self, values: torch.Tensor, special: torch.Tensor) -> torch.Tensor:
        """`special` at one position, which is often the first or last, or at many."""
        mask = self.uniform() < (0, 0, 0.1, 0.4)[self.one(4)]
        count = mask.numel()
        mask.view(-1)[(0, count - 1, self.one(count), self.one(count))[self.one(4)]] = True
        return torch.where(mask, special, values)


@functools.lru_cache(256)
def _options(spelled: str, options: tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
    """`spelled` tells 0.0 from -0.0 in the cache."""
    with torch.inference_mode(False):
        return torch.tensor(options, dtype=dtype, device="cpu")


def _masked(dice: Dice, _: Range) -> torch.Tensor:
    values = dice.normal().masked_fill(dice.uniform() < 0.4, -math.inf)
    if values.ndim and dice.one(2):
        length = values.size(-1)
        rows = values.view(-1, length)
        rows[dice.one(len(rows)), : length if dice.one(2) else length - 1] = -math.inf
    return values


def _singular(dice: Dice, _: Range) -> torch.Tensor:
    values = dice.normal()
    if values.ndim:
        axis = -1 - dice.one(min(values.ndim, 2))
        line = values.select(axis, dice.one(values.size(axis)))
        line.copy_(values.select(axis, 0) * dice.one(2))
    return values


def _exp_edge(dice: Dice, info: Range) -> torch.Tensor:
    single = torch.finfo(torch.float32)
    edges = [math.log(info.max), math.log(single.max), -math.log(info.eps), -math.log(single.eps)]
    edge = edges[0] if dice.one(2) else edges[dice.one(4)]
    return edge * dice.uniform(0.9, 1.25) * dice.among(*((1, -1), (1,), (-1,))[dice.one(3)])


def _limits(dice: Dice, info: Range) -> torch.Tensor:
    edges = dice.among(info.max, info.max * 0.6, info.max**0.5 * 1.5, info.tiny, info.tiny / 4)
    return dice.sprinkle(dice.normal(), edges * dice.among(1, -1))


FLOATING: dict[str, Callable[[Dice, Range], torch.Tensor]] = {
    "normal": lambda dice, _: dice.normal(),
    # Short in decimal, never zero, and exact in no dtype, so that a backward pass that narrows them shows.
    "cotangent": lambda dice, _: dice.normal().mul_(4).floor_().div_(4).add_(0.1),
    "wide": lambda dice, _: dice.normal() * 8,
    "positive": lambda dice, _: dice.uniform(0.1, 3),
    "negative": lambda dice, _: -dice.uniform(0.1, 24),
    "small": lambda dice, info: dice.magnitudes(max(info.eps / 30, 1e-12), 1e-2),
    "tiny": lambda dice, info: dice.magnitudes(info.tiny * 4, info.tiny**0.4),
    "large": lambda dice, info: dice.magnitudes(100, max(101, min(info.eps**-1.7, info.max / 4))),
    "huge": lambda dice, info: dice.magnitudes(info.max**0.45, info.max / 2),
    "spread": lambda dice, info: dice.uniform(math.log(info.tiny), math.log(info.max)).exp() * dice.among(1, -1),
    "limits": _limits,
    "exp_edge": _exp_edge,
    "offset": lambda dice, info: dice.normal() + info.eps**-0.5 * (1, 2, -1)[dice.one(3)],
    "near_one": lambda dice, info: (1 + dice.magnitudes(info.eps, 0.05)) * dice.among(1, 1, -1),
    "ties": lambda dice, _: dice.among(0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, -1.5, 2, -2, 2.5, -2.5, 3, -3, 6, 6),
    "zeros": lambda dice, _: dice.sprinkle(dice.normal() * (dice.one(4) > 0), dice.among(0.0, -0.0)),
    "constant": lambda dice, _: torch.full(dice.shape, (1, -2, 0.5, 3)[dice.one(4)], dtype=torch.float64),
    "singular": _singular,
    "nan": lambda dice, _: dice.sprinkle(dice.normal(), dice.among(math.nan)),
    "inf": lambda dice, _: dice.sprinkle(dice.normal(), dice.among(math.inf, math.inf, -math.inf)),
    "masked": _masked,
    "special": lambda dice, _: dice.among(math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3),
}


def integers(recipe: str, dice: Dice, low: int, high: int) -> torch.Tensor:
    """The integer counterpart of a recipe, within bounds."""

    def between(start: int, end: int) -> torch.Tensor:
        return dice.integers(min(max(start, low), high), max(min(end, high), low))

    def past(bound: int) -> torch.Tensor:
        return between(bound + 1, bound * 4) if bound < high else between(high // 2, high)

    match recipe:
        case "huge":
            return past(2**53)
        case "large" | "offset":
            return past(2**24)
        case "exp_edge":
            return past(2**31)
        case "spread" | "inf":
            return between(low, high)
        case "limits" | "special" | "nan":
            edges = dice.among(low, high, min(low + 1, high), max(high - 1, low), dtype=torch.int64)
            return dice.sprinkle(between(-3, 3), edges)
        case "ties" | "near_one" | "singular":
            return between(-1, 2)
        case "zeros" | "tiny":
            return dice.sprinkle(between(-9, 9), between(0, 0))
        case "constant":
            return torch.full(dice.shape, int(between(1, 3).flatten()[0]))
        case "negative" | "masked":
            return between(-100, -1)
        case "positive":
            return between(1, 9)
        case "wide":
            return between(-120, 120)
    return between(-9, 9)


def booleans(recipe: str, dice: Dice) -> torch.Tensor:
    share = {
        "constant": 1,
        "huge": 1,
        "zeros": 0,
        "tiny": 0,
        "positive": 0.95,
        "large": 0.95,
        "offset": 0.95,
        "small": 0.05,
    }
    values = dice.uniform() < share.get(recipe, 0.5)
    if recipe == "masked" and values.ndim:
        values.view(-1, values.size(-1))[0] = False
    return values
