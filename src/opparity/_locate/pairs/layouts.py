"""The ways in which a tensor of one model can lie in a tensor of the other."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from opparity._locate.pairs.side import Shape, is_nested

Steps = list[tuple[Callable[..., torch.Tensor], tuple[Any, ...]]]
"""Tensor methods with their arguments."""
SAMPLE = 128
_MOST_AXES, _MOST_SLICES = 5, 1024


class Layout(NamedTuple):
    """The reference's tensor is reshaped, perhaps cut, permuted, and reshaped to the subject's."""

    shape: Shape
    cut: tuple[int, int, int] | None
    """An axis, a start and a length."""
    order: tuple[int, ...]
    final: Shape

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        return cls(shape, None, tuple(range(len(shape))), shape)

    @property
    def _cut_shape(self) -> Shape:
        return tuple(self.cut[2] if self.cut and axis == self.cut[0] else n for axis, n in enumerate(self.shape))

    @property
    def permutes(self) -> bool:
        return list(self.order) != sorted(self.order)

    def steps(self, given: Shape) -> Steps:
        steps: Steps = []
        if self.cut or self.permutes:
            steps += [] if given == self.shape else [(torch.Tensor.reshape, (self.shape,))]
            steps += [(torch.Tensor.narrow, self.cut)] if self.cut else []
            steps += [(torch.Tensor.permute, (self.order,))] if self.permutes else []
            given = tuple(self._cut_shape[axis] for axis in self.order)
        return steps if given == self.final else [*steps, (torch.Tensor.reshape, (self.final,))]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return applied(self.steps(tuple(tensor.shape)), tensor)

    def positions(self) -> np.ndarray:
        """Where the subject's sampled elements are in the reference's flattened tensor."""
        shape = self._cut_shape or (1,)
        order = self.order or (0,)
        index = dict(zip(order, np.unravel_index(sampled(math.prod(shape)), [shape[n] for n in order]), strict=True))
        if self.cut:
            index[self.cut[0]] = index[self.cut[0]] + self.cut[1]
        return np.ravel_multi_index([index[axis] for axis in range(len(shape))], self.shape or (1,))


def applied(steps: Steps, tensor: torch.Tensor) -> torch.Tensor:
    for method, arguments in steps:
        tensor = method(tensor, *arguments)
    return tensor


def as_held(tensor: torch.Tensor, own: torch.Tensor) -> Steps:
    """What gives a tensor of the right shape the dtype of the model's own, and its order in memory."""
    steps: Steps = [] if tensor.dtype == own.dtype else [(torch.Tensor.to, (own.dtype,))]
    order = tuple(sorted(range(own.ndim), key=lambda axis: -own.stride()[axis]))
    if own.is_contiguous() or 0 in own.stride():
        return steps if tensor.is_contiguous() else [*steps, (torch.Tensor.contiguous, ())]
    if tensor.permute(order).is_contiguous():
        return steps
    back = tuple(map(order.index, range(own.ndim)))
    return [*steps, (torch.Tensor.permute, (order,)), (torch.Tensor.contiguous, ()), (torch.Tensor.permute, (back,))]


@functools.lru_cache(maxsize=256)
def sampled(count: int) -> np.ndarray:
    """The positions by which tensors of this many elements are told apart."""
    return np.arange(SAMPLE) % count if count <= SAMPLE else np.random.default_rng(0).integers(count, size=SAMPLE)


@functools.lru_cache(maxsize=512)
def layouts(theirs: tuple[Shape, ...], ours: tuple[Shape, ...], cut: bool) -> tuple[list[Layout], torch.Tensor]:
    """With a row of `positions` for each. Both sides give all the shapes that they arrange the value in."""
    theirs, ours = ([shape for shape in side if is_nested(shape, side[0])] for side in (theirs, ours))  # type: ignore[assignment]
    found: dict[bytes, Layout] = {}
    for layout in (_slices if cut else _arrangements)(theirs, ours):
        found.setdefault(layout.positions().tobytes(), layout)
    rows = np.array([np.frombuffer(key, dtype=np.intp) for key in found], dtype=np.int64).reshape(-1, SAMPLE)
    return list(found.values()), torch.from_numpy(rows)


def _arrangements(theirs: tuple[Shape, ...], ours: tuple[Shape, ...]) -> Iterator[Layout]:
    final = ours[0]
    yield Layout.plain(final)
    for shape in map(_squeezed, theirs):
        for order in _orders(shape):
            if is_nested(tuple(shape[axis] for axis in order), final):
                yield Layout(shape, None, order, final)
    for shape in map(_squeezed, ours):
        for order in _orders(shape):
            if is_nested(before := tuple(shape[axis] for axis in order), theirs[0]):
                yield Layout(before, None, tuple(map(order.index, range(len(order)))), final)


def _slices(theirs: tuple[Shape, ...], ours: tuple[Shape, ...]) -> Iterator[Layout]:
    """One token of a sequence, one head, or one chunk."""
    for whole, part in itertools.product(theirs, ours):
        axes = [n for n in range(len(whole)) if whole[n] != part[n]] if len(whole) == len(part) else []
        if len(axes) == 1 and (total := whole[axes[0]]) > (length := part[axes[0]]):
            starts = [*range(0, total - length, length)][:_MOST_SLICES]
            for start in (*starts, total - length):
                yield Layout(whole, (axes[0], start, length), tuple(range(len(whole))), ours[0])


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.permutations(range(len(shape))) if len(shape) <= _MOST_AXES else iter(())
