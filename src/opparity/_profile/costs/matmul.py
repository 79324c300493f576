"""Matrix products. A bias is the starting value of the multiply-adds, so it adds bytes and no FLOPs."""

import math
from collections.abc import Sequence
from typing import Any

from opparity._profile.arguments import Tensor, itemsize
from opparity._profile.costs.model import Count, broadcast, like, model, read


def _columns(b: Tensor) -> int:
    return b.shape[-1] if len(b.shape) > 1 else 1


def _flops(a: Tensor, b: Tensor) -> int:
    return (8 if (a.dtype or "").startswith("complex") else 2) * a.numel * _columns(b)


def _elements(a: Tensor, b: Tensor) -> int:
    return math.prod(a.shape[:-1]) * _columns(b)


@model("mm bmm mv dot vdot")
def product(a: Tensor, b: Tensor, *_: Any) -> Count:
    """2·B·M·N·K, or four times that for complex numbers."""
    return _flops(a, b), read(a, b) + _elements(a, b) * a.itemsize


@model("addmm baddbmm addmv _addmm_activation")
def product_with_bias(bias: Tensor, a: Tensor, b: Tensor, *_: Any) -> Count:
    """2·B·M·N·K."""
    flops, moved = product(a, b)
    return flops, moved + read(bias)


@model("addbmm")
def summed_products(bias: Tensor, a: Tensor, b: Tensor, *_: Any) -> Count:
    """2·B·M·N·K."""
    return _flops(a, b), read(bias, a, b) + a.shape[1] * b.shape[2] * a.itemsize


@model("addr")
def outer(bias: Tensor, a: Tensor, b: Tensor, *_: Any) -> Count:
    """2·M·N."""
    return 2 * a.numel * b.numel, read(bias, a, b) + a.numel * b.numel * a.itemsize


@model("_int_mm")
def integer_product(a: Tensor, b: Tensor, *_: Any) -> Count:
    """2·M·N·K."""
    return _flops(a, b), read(a, b) + _elements(a, b) * 4


@model("_scaled_mm")
def scaled_product(a: Tensor, b: Tensor, *rest: Any) -> Count:
    """2·M·N·K."""
    return _flops(a, b), read(a, b, rest[:4]) + _elements(a, b) * itemsize(a.dtype if rest[4] is None else rest[4])


@model("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Count:
    """`bilinear` and its gradients: 2 for each term of the first contraction, and of the second."""
    first, second, third = (_unsqueezed(tensor, new) for tensor, new in zip((a, b, c), axes[:3], strict=True))
    summed = set(axes[3])
    pair = broadcast(first, second)
    triple = broadcast([1 if axis in summed & set(axes[2]) else n for axis, n in enumerate(pair)], third)
    result = Tensor(tuple(n for axis, n in enumerate(triple) if axis not in summed), dtype=a.dtype)
    return 2 * (math.prod(pair) + math.prod(triple)), read(a, b, c) + like(result)


def _unsqueezed(tensor: Tensor, new: Sequence[int]) -> list[int]:
    shape = list(tensor.shape)
    for axis in sorted(new):
        shape.insert(axis, 1)
    return shape
