"""Shapes and per-axis arguments, for the operators that work on batches of images."""

import math
from collections.abc import Sequence
from typing import Any

from opparity._cases.draw import OMIT, Draw

MOST_OUTPUT = 300_000
"""Elements of a result that is larger than the arguments, whose size nothing else bounds."""


def per_axis(d: Draw, rank: int, *options: Any) -> Any:
    """One value for all the axes, or a tuple of one for each."""
    return tuple(d.pick(*options) for _ in range(rank)) if d.chance(0.5) else d.pick(*options)


def maybe_per_axis(d: Draw, rank: int, *options: Any) -> Any:
    return per_axis(d, rank, *options) if d.maybe(True) else OMIT


def each(value: Any, rank: int, default: Any = None) -> tuple[Any, ...]:
    """What a per-axis argument means on each axis."""
    value = default if value is OMIT else value
    return value if isinstance(value, tuple) else (value,) * rank


def capped(value: Any, caps: Sequence[int]) -> Any:
    """A per-axis argument, in the same spelling, with no entry above its cap."""
    if value is OMIT:
        return OMIT
    return tuple(map(min, value, caps)) if isinstance(value, tuple) else min(value, *caps)


def reaches(kernel: Any, dilation: Any, rank: int) -> list[int]:
    """How far a dilated window extends along each axis."""
    return [(size - 1) * gap + 1 for size, gap in zip(each(kernel, rank), each(dilation, rank, 1), strict=True)]


def batch(d: Draw, *beside: int) -> tuple[int, ...]:
    """The batch axis, or none for an unbatched call."""
    return () if d.chance(0.2) else (d.size(0, room(*beside)),)


def lengths(d: Draw, shortest: Sequence[int], beside: Sequence[int] = (), budget: int = MOST_OUTPUT) -> tuple[int, ...]:
    """Axes of at least these lengths, whose product with the axes `beside` stays near the budget."""
    chosen: list[int] = []
    for least in shortest:
        chosen.append(least - 1 + d.size(1, room(*beside, *chosen, budget=budget)))
    return tuple(chosen)


def room(*sizes: int, budget: int = MOST_OUTPUT) -> int:
    """The longest axis that fits the budget beside these."""
    return max(1, budget // math.prod(max(size, 1) for size in sizes))
