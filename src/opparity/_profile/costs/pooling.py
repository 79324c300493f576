"""One addition or comparison for each element of each window."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import INDEX, Count, declare, like, model, per_axis, positions, read

Axes = Sequence[int]
_WINDOWS = "Output elements · window elements."
_ADAPTIVE = "The sizes of all windows, summed."


def _planes(x: Tensor, rank: int) -> int:
    return math.prod(x.shape[:-rank])


def _pooled(rank: int, index: int, x: Tensor, kernel: Axes, *sliding: Any) -> Count:
    elements = _planes(x, rank) * positions(x.shape[-rank:], kernel, *sliding[:4])
    return elements * math.prod(per_axis(kernel, rank)), read(x) + elements * (x.itemsize + index)


def _average(rank: int, x: Tensor, kernel: Axes, stride: Axes, padding: Axes, ceil_mode: bool, *_: Any) -> Count:
    return _pooled(rank, 0, x, kernel, stride, padding, (1,), ceil_mode)


def _average_backward(rank: int, grad: Tensor, x: Tensor, kernel: Axes, *_: Any) -> Count:
    return grad.numel * math.prod(per_axis(kernel, rank)), read(grad) + like(x)


def _covered(rank: int, x: Tensor, size: Axes) -> int:
    """m adaptive windows over n elements share one at each boundary that is not a whole number."""
    axes = zip(x.shape[-rank:], size, strict=True)
    return _planes(x, rank) * math.prod(n + m - math.gcd(n, m) for n, m in axes)


def _adaptive(rank: int, index: int, x: Tensor, size: Axes, *_: Any) -> Count:
    size = per_axis(size, rank)
    return _covered(rank, x, size), read(x) + _planes(x, rank) * math.prod(size) * (x.itemsize + index)


def _adaptive_backward(rank: int, grad: Tensor, x: Tensor, *_: Any) -> Count:
    return _covered(rank, x, grad.shape[-rank:]), read(grad) + like(x)


def _fractional(rank: int, x: Tensor, kernel: Axes, size: Axes, *_: Any) -> Count:
    elements = _planes(x, rank) * math.prod(size)
    return elements * math.prod(kernel), read(x) + elements * (x.itemsize + INDEX)


for _rank in (2, 3):
    declare(f"avg_pool{_rank}d", functools.partial(_average, _rank), _WINDOWS)
    declare(f"avg_pool{_rank}d_backward", functools.partial(_average_backward, _rank), _WINDOWS)
    declare(f"max_pool{_rank}d_with_indices", functools.partial(_pooled, _rank, INDEX), _WINDOWS)
    declare(f"fractional_max_pool{_rank}d", functools.partial(_fractional, _rank), _WINDOWS)
    declare(f"_adaptive_avg_pool{_rank}d", functools.partial(_adaptive, _rank, 0), _ADAPTIVE)
    declare(f"_adaptive_avg_pool{_rank}d_backward", functools.partial(_adaptive_backward, _rank), _ADAPTIVE)
    declare(f"adaptive_max_pool{_rank}d", functools.partial(_adaptive, _rank, INDEX), _ADAPTIVE)
declare("max_pool1d", functools.partial(_pooled, 1, 0), _WINDOWS)


@model(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward"
    " adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward"
)
def maximum_backward(grad: Tensor, x: Tensor, *_: Any) -> Count:
    """1 per element of the incoming gradient."""
    return grad.numel, read(grad) + grad.numel * INDEX + like(x)


@model("max_unpool2d max_unpool3d")
def unpool(x: Tensor, indices: Tensor, size: Axes, *_: Any) -> Count:
    """0."""
    return 0, read(x, indices) + _planes(x, len(size)) * math.prod(size) * x.itemsize
