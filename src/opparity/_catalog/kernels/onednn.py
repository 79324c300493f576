"""Kernels for tensors in oneDNN's own layout. A case holds dense ones, which are converted for the call."""

from functools import partial
from typing import Any

import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.windows import lengths
from opparity._catalog.written import Function, by_schema, converting, kernel

_MILD = Domain(mild=True, grad=False)
_SINGLE = (torch.float32,)
"""Whether it has narrower ones depends on the processor."""


def _opaque(x: torch.Tensor) -> torch.Tensor:
    return x.to_mkldnn()


_FIRST, _BOTH = converting(_opaque), converting(_opaque, _opaque)


def _tensor(d: Draw, ranks: Any = (2, 3, 4)) -> Tensor:
    return d.tensor(d.shape(ranks, least=1, most=65), _MILD)


def _transposed(d: Draw) -> Arguments:
    return call(x := _tensor(d), d.integer(0, x.ndim - 1), d.integer(0, x.ndim - 1))


kernel("to_mkldnn", lambda d: call(_tensor(d)), converting(), _SINGLE)
kernel("_mkldnn_reshape", lambda d: call(x := _tensor(d), x.shape[::-1]), _FIRST, _SINGLE)
kernel("_mkldnn_transpose", _transposed, _FIRST, _SINGLE)
kernel("mkldnn_reorder_conv2d_weight", lambda d: call(_tensor(d, 4)), _FIRST, _SINGLE)
kernel("mkldnn_reorder_conv3d_weight", lambda d: call(_tensor(d, 5)), _FIRST, _SINGLE)


def _linear(d: Draw) -> dict[str, Any]:
    rows, inputs, outputs = d.shape(3, least=1, most=130)
    x = d.tensor((rows, inputs), _MILD)
    return {
        "self": x,
        "input": x,
        "input_size": x.shape,
        "weight": d.tensor((outputs, inputs), Domain(mild=True, grad=False, contiguous=True)),
        "grad_output": d.tensor((rows, outputs), _MILD),
        "output_mask": (True, True, True),
        "bias_defined": True,
    }


by_schema("mkldnn_linear mkldnn_linear_backward mkldnn_linear_backward_weights", _linear, _BOTH, _SINGLE)
by_schema("mkldnn_linear_backward_input", _linear, converting(None, _opaque), _SINGLE)


def _windows(d: Draw, rank: int) -> Arguments:
    window, stride = ([d.pick(2, 1, 3) for _ in range(rank)] for _ in range(2))
    planes = d.size(1, 5), d.size(1, 35)
    x = d.tensor((*planes, *lengths(d, window, planes, 20_000)), _MILD)
    return call(x, window, stride, [d.integer(0, size // 2) for size in window])


def _tiles(d: Draw) -> dict[str, Any]:
    """The windows must divide the image."""
    planes, size = (d.size(1, 5), d.size(1, 35)), (d.size(1, 9), d.size(1, 9))
    x = d.tensor((*planes, *(length * d.pick(2, 1, 3) for length in size)), _MILD)
    return {"self": x, "output_size": size, "grad_output": d.tensor((*planes, *size), _MILD)}


def _pooled_gradient(backward: Function, x: torch.Tensor, *window: Any) -> torch.Tensor:
    """The maxima stand in for their own gradient. Only an input that takes a gradient leaves them a workspace."""
    image = _opaque(x.detach()).requires_grad_()
    with torch.enable_grad():
        maxima = (torch.mkldnn_max_pool2d if x.ndim == 4 else torch.mkldnn_max_pool3d)(image, *window).detach()
    return backward(maxima, maxima, image.detach(), *window).to_dense()


for _rank in (2, 3):
    kernel(f"mkldnn_max_pool{_rank}d_backward", partial(_windows, rank=_rank), _pooled_gradient, _SINGLE)
    kernel(f"mkldnn_max_pool{_rank}d", partial(_windows, rank=_rank), _FIRST, _SINGLE)
by_schema("mkldnn_adaptive_avg_pool2d", _tiles, _FIRST, _SINGLE)
by_schema("mkldnn_adaptive_avg_pool2d_backward", _tiles, _BOTH, _SINGLE)
