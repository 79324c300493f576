"""Convolution as its definition counts it, taps on padding included, whatever algorithm ran. Bias adds no FLOPs."""

import math
from collections.abc import Sequence
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, like, model, per_axis, positions, read, wanted

Axes = Sequence[int]


@model("convolution _convolution convolution_overrideable")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    transposed: bool,
    output_padding: Axes,
    groups: int,
    *_: Any,
) -> Count:
    """2 · batch · weight elements · positions, which are the output's, or the input's when transposed."""
    lengths, kernel = x.shape[2:], weight.shape[2:]
    if transposed:
        settings = (per_axis(value, len(kernel)) for value in (stride, padding, dilation, output_padding))
        axes = zip(lengths, kernel, *settings, strict=True)
        places = math.prod(lengths)
        result = (
            weight.shape[1] * groups * math.prod((n - 1) * s - 2 * p + d * (k - 1) + o + 1 for n, k, s, p, d, o in axes)
        )
    else:
        places = positions(lengths, kernel, stride, padding, dilation)
        result = weight.shape[0] * places
    return 2 * x.shape[0] * weight.numel * places, read(x, weight, bias) + x.shape[0] * result * x.itemsize


@model("convolution_backward")
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Count:
    """The forward count for the input's gradient, and again for the weight's. For a bias alone, 1 per element."""
    transposed, mask = rest[4], rest[7]
    once = 2 * x.shape[0] * weight.numel * math.prod((x if transposed else grad).shape[2:])
    bias = Tensor(grad.shape[1:2], dtype=grad.dtype)
    moved = read(grad) + mask[0] * read(weight) + mask[1] * read(x) + wanted(mask, x, weight, bias)
    return once * (mask[0] + mask[1]) if mask[0] or mask[1] else grad.numel, moved


@model("im2col")
def unfold(x: Tensor, kernel: Axes, dilation: Axes, padding: Axes, stride: Axes, *_: Any) -> Count:
    """`unfold`: 0."""
    columns = math.prod(per_axis(kernel, 2)) * positions(x.shape[-2:], kernel, stride, padding, dilation)
    return 0, read(x) + math.prod(x.shape[:-2]) * columns * x.itemsize


@model("col2im")
def fold(columns: Tensor, size: Axes, kernel: Axes, *_: Any) -> Count:
    """`fold`: 1 per input element."""
    planes = math.prod(columns.shape[:-1]) // math.prod(per_axis(kernel, 2))
    return columns.numel, read(columns) + like(Tensor((planes, *per_axis(size, 2)), dtype=columns.dtype))
