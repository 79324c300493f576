"""The pieces of the transformer layers' fast path."""

from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.written import Function, kernel

_MILD = Domain(mild=True, grad=False)


def _masked_scores(d: Draw) -> Arguments:
    shape = d.shape((2, 1, 3, 4), least=1)
    return call(d.tensor(shape, _MILD), d.tensor(shape, dtype=torch.bool), d.integer(0, len(shape) - 1), 2)


def _with_one_kept(softmax: Function, x: torch.Tensor, mask: torch.Tensor, dim: int, kind: int) -> torch.Tensor:
    """A row that is masked throughout has no softmax."""
    return softmax(x, mask & ~mask.all(dim, keepdim=True), dim, kind)


def _masked_gradient(d: Draw) -> Arguments:
    x, mask, dim, _ = _masked_scores(d).args
    return call(x, d.tensor(x.shape, between(0, 1, strict=True, mild=True, grad=False)), mask, dim)


def _zero_where_masked(backward: Function, grad: torch.Tensor, output: torch.Tensor, mask: Any, dim: int) -> Any:
    """As the forward pass leaves it."""
    return backward(grad, output.masked_fill(mask, 0), mask, dim)


def _sizes(d: Draw) -> tuple[int, int, int, int]:
    """The batch, the length, the width and the number of heads."""
    heads = d.pick(2, 1, 3)
    return d.size(1, 5), d.size(1, 65), heads * d.size(1, 17), heads


def _projected(d: Draw) -> Arguments:
    batch, length, width, heads = _sizes(d)
    return call(d.tensor((batch, length, 3 * width), _MILD), d.tensor((3 * width,), _MILD), heads)


def _multi_head(d: Draw) -> Arguments:
    batch, length, width, heads = _sizes(d)
    small = between(-0.5, 0.5, strict=True, mild=True, grad=False)
    inputs = (d.tensor((batch, length, width), _MILD) for _ in range(3))
    weights = (d.tensor(shape, small) for shape in ((3 * width, width), (3 * width,), (width, width), (width,)))
    return call(*inputs, width, heads, *weights, average_attn_weights=d.maybe(False, True))


kernel("_masked_softmax", _masked_scores, _with_one_kept)
kernel("_masked_softmax_backward", _masked_gradient, _zero_where_masked)
kernel("_transform_bias_rescale_qkv", _projected)
kernel("_native_multi_head_attention", _multi_head, dtypes=(torch.float32, torch.float64))
