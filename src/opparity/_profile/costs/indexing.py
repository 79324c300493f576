"""Only the elements that are picked are read or written. A form that is not in place also copies its input."""

import math
from collections.abc import Callable
from typing import Any

from opparity._profile.arguments import Tensor, tensors
from opparity._profile.costs.model import UNKNOWN, Count, broadcast, declare, length, like, model, read


def _others(x: Tensor, dim: int) -> int:
    """Elements of one slice along the axis."""
    return x.numel // length(x, dim) if x.numel else 0


def _picked(x: Tensor, indices: tuple[Tensor | None, ...]) -> float:
    given = tensors(indices)
    if any(index.dtype in ("bool", "uint8") for index in given):
        return UNKNOWN
    whole = [n for axis, n in enumerate(x.shape) if axis >= len(indices) or indices[axis] is None]
    return math.prod(whole) * math.prod(broadcast(*(index.shape for index in given)))


def _gathered(x: Tensor, elements: float, indices: Any) -> Count:
    return 0, read(indices) + 2 * elements * x.itemsize


declare("gather", lambda x, _, index, *__: _gathered(x, index.numel, index), "0.")
declare("take", lambda x, index, *_: _gathered(x, index.numel, index), "0.")
declare("index_select", lambda x, dim, index, *_: _gathered(x, index.numel * _others(x, dim), index), "0.")
declare("embedding", lambda weight, index, *_: _gathered(weight, index.numel * weight.shape[1], index), "0.")
_BY_MASK = "0. With a mask the bytes depend on its values, and are null."
declare("index _unsafe_index", lambda x, indices, *_: _gathered(x, _picked(x, indices), indices), _BY_MASK)
declare("masked_select masked_scatter masked_scatter_backward", lambda *_: (0, UNKNOWN), _BY_MASK)


def _scatter(names: str, elements: Callable[..., float], accumulates: Callable[..., bool], text: str) -> None:
    def in_place(x: Tensor, *rest: Any) -> Count:
        written, adds = elements(x, *rest), bool(accumulates(*rest))
        operands = sum(min(tensor.stored, written * tensor.itemsize) for tensor in tensors(rest))
        return written if adds else 0, operands + (1 + adds) * written * x.itemsize

    def copying(x: Tensor, *rest: Any) -> Count:
        flops, moved = in_place(x, *rest)
        return flops, moved + read(x) + like(x)

    for name in names.split():
        declare(f"{name}_", in_place, text)
        declare(name, copying, text)


def _at_elements(_x: Tensor, _dim: int, index: Tensor, *_: Any) -> int:
    return index.numel


def _at_slices(x: Tensor, dim: int, index: Tensor, *_: Any) -> int:
    return index.numel * _others(x, dim)


_ADDS = "1 per element written."
_MAY_ADD = "0, or 1 per element written when it accumulates."
_scatter("scatter", _at_elements, lambda *rest: len(rest) > 3, _MAY_ADD)
_scatter("put", lambda _, index, *__: index.numel, lambda *rest: rest[2], _MAY_ADD)
_scatter("scatter_add scatter_reduce", _at_elements, lambda *_: True, _ADDS)
_scatter("index_add index_reduce", _at_slices, lambda *_: True, _ADDS)
_scatter("index_copy index_fill", _at_slices, lambda *_: False, "0.")
_scatter("index_put _index_put_impl", lambda x, indices, *_: _picked(x, indices), lambda *rest: rest[2], _MAY_ADD)


@model("embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, *_: Any) -> Count:
    """1 per element of the incoming gradient. The whole table's gradient is written."""
    return grad.numel, read(grad, indices) + rows * grad.shape[-1] * grad.itemsize


@model("embedding_renorm")
def embedding_renorm(weight: Tensor, indices: Tensor, *_: Any) -> Count:
    """3 per element of the rows looked up."""
    elements = min(indices.numel, weight.shape[0]) * weight.shape[1]
    return 3 * elements, _gathered(weight, elements, indices)[1]


@model("_embedding_bag _embedding_bag_forward_only")
def bag(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Count:
    """1 per element looked up, or 2 with per-sample weights."""
    scales, bags = rest[3], offsets.numel - bool(rest[4])
    moved = read(indices, offsets, scales) + (indices.numel + bags) * weight.shape[1] * weight.itemsize
    return (1 + isinstance(scales, Tensor)) * indices.numel * weight.shape[1], moved


@model("_embedding_bag_backward")
def bag_backward(grad: Tensor, indices: Tensor, *rest: Any) -> Count:
    """As forward. The whole table's gradient is written, unless it is sparse."""
    rows, scales = indices.numel if rest[7] else rest[4], rest[8]
    moved = read(grad, indices, scales) + rows * grad.shape[1] * grad.itemsize
    return (1 + isinstance(scales, Tensor)) * indices.numel * grad.shape[1], moved


@model("_embedding_bag_per_sample_weights_backward")
def bag_scales_backward(grad: Tensor, weight: Tensor, indices: Tensor, *_: Any) -> Count:
    """2 per element looked up."""
    elements = indices.numel * weight.shape[1]
    return 2 * elements, read(grad, indices) + (elements + indices.numel) * weight.itemsize
