"""What each of the example's tensors holds (data, a mask or indices), and how to draw more of the same."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from opparity._aten.precision import inexact, is_float8
from opparity._cases import layouts, recipes
from opparity._cases.case import Axes, Case, Tensor
from opparity._cases.recipes import Dice
from opparity._cases.values import peek, representative, values_of, with_values
from opparity._vary.example import Example

Shapes = Mapping[str, tuple[int, ...]]
_MASKED_BELOW = -1e4
_CANDIDATES = 4


@dataclass(frozen=True)
class Contents:
    """Data. The subclasses are the other kinds."""

    values: torch.Tensor
    """The example's."""

    def like(self, dice: Dice, shapes: Shapes) -> torch.Tensor:
        """Values from the example's own distribution. `shapes` are those of all the call's tensors."""
        drawn = self._resampled(dice)
        if not drawn.is_floating_point():
            return drawn
        pool = _numbers(representative(self.values))
        ordinary = pool[pool.isfinite() & (pool > _MASKED_BELOW)]
        if len(ordinary) > 1:
            moved = (drawn + dice.normal() * ordinary.std() / 8).clamp(ordinary.min(), ordinary.max())
            drawn = moved.where(drawn.isfinite() & (drawn > _MASKED_BELOW), drawn)
        return _structure_of(self.values)(drawn)

    def other(self, recipe: str, dice: Dice, shapes: Shapes) -> torch.Tensor:
        """Values of another distribution, with the example's structure."""
        if not self.values.is_floating_point():
            return self.like(dice, shapes)
        drawn = recipes.FLOATING[recipe](dice, recipes.range_of(self.values.dtype))
        if self.values.shape == drawn.shape:
            drawn = drawn.where(_numbers(self.values) > _MASKED_BELOW, _numbers(self.values))
        return _structure_of(self.values)(drawn)

    def _resampled(self, dice: Dice) -> torch.Tensor:
        pool = _numbers(representative(self.values)).flatten()
        return pool[dice.integers(0, len(pool) - 1)] if len(pool) else torch.zeros(dice.shape, dtype=pool.dtype)


@dataclass(frozen=True)
class Mask(Contents):
    """Two values. Each row starts as the example's first does, since a row that is all masked is another matter."""

    def like(self, dice: Dice, shapes: Shapes) -> torch.Tensor:
        return self._drawn(dice, None)

    def other(self, recipe: str, dice: Dice, shapes: Shapes) -> torch.Tensor:
        return self._drawn(dice, {"positive": 0.9, "negative": 0.1, "constant": 1}.get(recipe, 0.5))

    def _drawn(self, dice: Dice, share: float | None) -> torch.Tensor:
        values = _numbers(self.values)
        first = values.flatten()[0]
        second = next(iter(values[values != first][:1]), 1 - first)
        same = dice.uniform() < ((values == first).double().mean() if share is None else share)
        if (triangle := _triangle(values == first) or _triangle(values != first, True)) and len(dice.shape) > 1:
            same = triangle(torch.ones_like(same))
        elif same.ndim:
            same[..., 0] = True
        return torch.where(same, first, second)


@dataclass(frozen=True)
class Integers(Contents):
    """Indices, lengths or offsets, which follow the axes that bound them. Negative ones are markers, and stay."""

    axes: Axes = ()
    """Those whose length is the bound."""
    bound: int = 0
    is_index: bool = False
    """The reference takes everything below the bound, and not the bound itself."""
    distinct: bool = False

    def like(self, dice: Dice, shapes: Shapes) -> torch.Tensor:
        values, drawn = _numbers(self.values), self._resampled(dice)
        if _is_sorted(values) and values.ndim == len(dice.shape) == 1:
            drawn = values[torch.linspace(0, len(values) - 1, dice.shape[0]).round().long()]
        elif self.is_index:
            return self._indices(dice, shapes, 1)
        if self.axes:
            scaled = (drawn * self._limit(shapes) // self.bound).clamp(min=min(int(values.min()), 1))
            drawn = scaled.where(drawn > 0, drawn)
        return drawn

    def other(self, recipe: str, dice: Dice, shapes: Shapes) -> torch.Tensor:
        if self.is_index:
            return self._indices(dice, shapes, {"ties": 0.2, "constant": 0}.get(recipe, 1))
        if self.axes and self.values.min() >= 0:
            return self.like(dice, shapes)
        low, high = int(self.values.min()), int(self.values.max())
        return _structure_of(self.values)(recipes.integers(recipe, dice, low, high))

    def _limit(self, shapes: Shapes) -> int:
        return min(shapes[name][axis] for name, axis in self.axes)

    def _indices(self, dice: Dice, shapes: Shapes, share: float) -> torch.Tensor:
        """From this share of the range, so that a small one gives many repeats. The first and the last are likely."""
        limit = self._limit(shapes)
        if self.distinct:
            count, order = math.prod(dice.shape), torch.randperm(limit, generator=dice.generator)
            # Past the limit there must be repeats, and the reference rejects these instead.
            return torch.cat([order, torch.full((count,), 2 * limit)])[:count].view(dice.shape)
        pool = Dice((max(1, int(limit * share)),), dice.generator).integers(0, limit - 1)
        drawn = pool[dice.integers(0, len(pool) - 1)]
        drawn = dice.sprinkle(drawn, dice.among(0, limit - 1, dtype=torch.int64)) if share and drawn.numel() else drawn
        markers = self._resampled(dice)
        return _structure_of(self.values)(drawn.where(markers >= 0, markers))


def contents_of(example: Example) -> dict[str, Contents]:
    return {name: _contents(example, name, peek(spec)) for name, spec in example.case.arguments.items()}


def _contents(example: Example, name: str, values: torch.Tensor) -> Contents:
    if values.is_complex() or not values.numel():
        return Contents(values)
    numbers = _numbers(representative(values))
    low, high = numbers.min().item(), numbers.max().item()
    two = bool(((numbers == low) | (numbers == high)).all()) and values.numel() > 2
    additive = high == 0 and low <= _MASKED_BELOW
    if values.dtype == torch.bool or (
        two and (additive or (high == 1 and low >= 0 and (not low or not inexact(values.dtype))))
    ):
        return Mask(values)
    return Contents(values) if values.is_floating_point() else _integers(example, name, values, int(high))


def _integers(example: Example, name: str, values: torch.Tensor, high: int) -> Integers:
    case = example.case
    lengths: dict[int, list[tuple[str, int]]] = {}
    for other, spec in case.tensors.items():
        for axis, length in enumerate(spec.shape if other != name else ()):
            lengths.setdefault(length, []).append((other, axis))

    def takes(number: int) -> bool:
        changed = values_of(case.tensors[name])
        changed.view(-1)[-1] = number
        return example.is_valid(case.with_tensor(name, with_values(case.tensors[name], changed)))

    largest = torch.iinfo(values.dtype).max
    candidates = sorted(length for length in lengths if high <= length < largest)
    for length in dict.fromkeys([*candidates[:_CANDIDATES], *candidates[-1:]]):
        if length > high and takes(length - 1) and not takes(length):
            return Integers(values, tuple(lengths[length]), length, True, example.needs_distinct_indices)
    if candidates and values.min() >= 0:
        return Integers(values, tuple(lengths[candidates[0]]), candidates[0])
    return Integers(values)


def holding(spec: Tensor, values: torch.Tensor) -> Tensor:
    """The description with these values, in memory of its own and with its axes in the same order there."""
    own = replace(with_values(spec, values.to(spec.dtype)), storage=None).laid_out("contiguous")
    if spec.given is None or layouts.overlaps(spec.shape, spec.given.strides):
        return own
    order = sorted(range(spec.ndim), key=lambda axis: -spec.given.strides[axis])  # type: ignore[union-attr]
    strides = torch.empty_permuted(own.shape, order, device="meta").stride()
    geometry = layouts.Geometry(strides, 0, own.numel)
    return own if geometry == own.geometry else replace(own, layout="given", given=geometry)


def dice_for(shape: tuple[int, ...], *key: int) -> Dice:
    return Dice(shape, torch.Generator().manual_seed(hash(key) % 2**62))


def shapes_of(case: Case) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in case.tensors.items()}


def _numbers(values: torch.Tensor) -> torch.Tensor:
    if is_float8(values.dtype) or values.is_floating_point():
        return values.double()
    return values if values.is_complex() else values.long()


Change = Callable[[torch.Tensor], torch.Tensor]


def _structure_of(example: torch.Tensor) -> Change:
    """Gives other values a property that the example has, and that a kernel may rely on."""
    values = _numbers(example)
    if _is_sorted(values):
        return lambda drawn: drawn.sort(-1).values
    if not values.is_floating_point() or not values.ndim or values.size(-1) < 2:
        return lambda drawn: drawn
    if (values >= 0).all() and ((values.sum(-1) - 1).abs() < 0.01).all():
        return lambda drawn: (drawn.abs() + 1e-3) / (drawn.abs() + 1e-3).sum(-1, keepdim=True)
    if triangle := _triangle(values != 0):
        return lambda drawn: triangle(drawn) + _heavy_diagonal(drawn)
    if values.ndim > 1 and values.size(-2) == values.size(-1) and values.std() and torch.allclose(values, values.mT):
        return lambda drawn: (drawn + drawn.mT) / 2 + _heavy_diagonal(drawn) if _is_square(drawn) else drawn
    return lambda drawn: drawn


def _is_sorted(values: torch.Tensor) -> bool:
    steps = values.diff() if values.ndim and values.size(-1) > 2 and not values.is_complex() else None
    return steps is not None and bool((steps >= 0).all() and steps.any())


def _is_square(values: torch.Tensor) -> bool:
    return values.ndim > 1 and values.size(-2) == values.size(-1)


def _triangle(present: torch.Tensor, inverted: bool = False) -> Change | None:
    """The function that keeps the triangle which these elements fill, if they fill one."""
    for keep in (torch.tril, torch.triu) if _is_square(present) and present.size(-1) > 2 else ():
        if present.equal(keep(torch.ones_like(present))):
            return (lambda ones: ~keep(ones)) if inverted else keep  # noqa: B023 (returned at once)
    return None


def _heavy_diagonal(values: torch.Tensor) -> torch.Tensor:
    """So large that the matrix is positive definite and well conditioned."""
    return torch.eye(*values.shape[-2:], dtype=values.dtype) * (2 * values.abs().sum(-1).max() + 1)
