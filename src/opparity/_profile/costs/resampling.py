"""A multiply-add for each tap. The weights and coordinates, which channels share, are left out."""

import math
from collections.abc import Sequence
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, declare, like, model, read, wanted

Axes = Sequence[int]


def _upsample(names: str, taps: int, text: str, antialias: bool = False) -> None:
    """`taps` is per axis. Antialiasing widens the filter by the factor that an axis shrinks."""

    def flops(source: Axes, size: Axes) -> float:
        axes = zip(source[2:], size, strict=True)
        return 2 * math.prod(source[:2]) * math.prod(taps * (max(n, m) if antialias else m) for n, m in axes)

    def forward(x: Tensor, size: Axes, *_: Any) -> Count:
        return flops(x.shape, size), read(x) + math.prod(x.shape[:2]) * math.prod(size) * x.itemsize

    def backward(grad: Tensor, size: Axes, source: Axes, *_: Any) -> Count:
        return flops(source, size) or grad.numel, read(grad) + math.prod(source) * grad.itemsize

    declare(names, forward, text)
    declare(" ".join(f"{name}_backward" for name in names.split()), backward, text)


_WIDENED = ", times the factor by which each axis shrinks."
_upsample("upsample_nearest#d _upsample_nearest_exact#d", 0, "0 forward. Backward, 1 per incoming element.")
_upsample("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", 2, "2 · 2^axes per output element.")
_upsample("upsample_bicubic2d", 4, "2 · 16 per output element.")
_upsample("_upsample_bilinear2d_aa", 2, f"2 · 4 per output element{_WIDENED}", antialias=True)
_upsample("_upsample_bicubic2d_aa", 4, f"2 · 16 per output element{_WIDENED}", antialias=True)
_upsample("_upsample_lanczos2d_aa", 6, f"2 · 36 per output element{_WIDENED}", antialias=True)


def _taps(grid: Tensor, mode: int) -> int:
    """PyTorch numbers the modes bilinear, nearest, bicubic."""
    return int((2, 0, 4)[mode] ** grid.shape[-1])


@model("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sample(x: Tensor, grid: Tensor, mode: int = 0, *_: Any) -> Count:
    """2 · taps per output element, with 2^axes taps (linear), 16 (cubic) or none (nearest)."""
    elements = x.shape[1] * math.prod(grid.shape[:-1])
    return 2 * _taps(grid, mode) * elements, read(x, grid) + elements * x.itemsize


@model("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, mode: int, *rest: Any) -> Count:
    """The forward count for the input's gradient, and again for each axis of the grid's. Nearest: 1 per element."""
    mask = rest[2]
    each = 2 * _taps(grid, mode) * (mask[0] + mask[1] * grid.shape[-1]) or mask[0]
    return each * grad.numel, read(grad, x, grid) + wanted(mask, x, grid)


declare(
    "cudnn_grid_sampler_backward",
    lambda x, grid, grad: grid_sample_backward(grad, x, grid, 0, 0, True, (True, True)),
    "As above, with both gradients.",
)


@model("affine_grid_generator")
def affine_grid(theta: Tensor, size: Axes, *_: Any) -> Count:
    """2 · elements of theta · grid points."""
    points = math.prod(size[2:])
    return 2 * theta.numel * points, read(theta) + like(Tensor((*theta.shape[:2], points), dtype=theta.dtype))
