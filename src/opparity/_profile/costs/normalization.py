"""FLOPs per element of the input. Work and results per row or channel, such as the statistics, are left out."""

from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, declare, like, model, read, wanted


def _normalized(flops: int, x: Tensor, *affine: Any) -> Count:
    return (flops + sum(isinstance(part, Tensor) for part in affine)) * x.numel, read(x, affine) + like(x)


@model("native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm")
def batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Count:
    """2 to normalise, 1 each for weight and bias, and 4 for the statistics when training."""
    training = next(value for value in rest if value is not None and not isinstance(value, Tensor))
    return _normalized(6 if training else 2, x, weight, bias)


declare("_batch_norm_with_update", lambda *a: _normalized(6, *a[:3]), "As batch norm when training.")
declare(
    "_batch_norm_no_update _native_batch_norm_legit_no_training batch_norm_elemt",
    lambda *a: _normalized(2, *a[:3]),
    "As batch norm when not training.",
)
_LAYER = "4 for the statistics, 2 to normalise, and 1 each for weight and bias."
declare("native_group_norm", lambda *a: _normalized(6, *a[:3]), _LAYER)
declare("native_layer_norm", lambda x, _, weight, bias, *__: _normalized(6, x, weight, bias), _LAYER)
declare("_fused_rms_norm", lambda x, _, weight, *__: _normalized(3, x, weight), "3, and 1 for the weight.")
declare("_weight_norm_interface", lambda v, g, *_: _normalized(2, v, g), "3.")
declare("renorm", lambda x, *_: _normalized(3, x), "3.")


def _gradients(flops: int, grad: Tensor, x: Tensor, weight: Any, mask: Any) -> Count:
    each = sum(count for count, asked in zip((flops, 2, 1), mask, strict=False) if asked)
    return (2 + each) * x.numel, read(grad, x, weight) + wanted(mask, x, weight, weight)


@model("native_batch_norm_backward batch_norm_backward")
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Count:
    """2 to normalise again, 8 for the input's gradient (1 when not training), 2 for the weight's, 1 for the bias's."""
    return _gradients(8 if rest[4] else 1, grad, x, weight, rest[6])


_BACKWARD = "As batch norm's gradient when training."
declare(
    "cudnn_batch_norm_backward miopen_batch_norm_backward",
    lambda x, grad, weight, *_: _gradients(8, grad, x, weight, (True, True, True)),
    _BACKWARD,
)
declare("native_layer_norm_backward", lambda grad, x, *r: _gradients(8, grad, x, r[3], r[5]), _BACKWARD)
declare("native_group_norm_backward", lambda grad, x, *r: _gradients(8, grad, x, r[2], r[7]), _BACKWARD)
declare(
    "_fused_rms_norm_backward",
    lambda grad, x, *r: _gradients(5, grad, x, r[2], r[3]),
    "2, then 5 for the input's gradient and 2 for the weight's.",
)


@model("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, *_: Any) -> Count:
    """5."""
    return 5 * v.numel, read(grad, v, g) + like(v, g)


@model("_softmax _log_softmax _safe_softmax")
def softmax(x: Tensor, *_: Any) -> Count:
    """5: maximum, subtraction, exponential, sum, and a division or subtraction."""
    return 5 * x.numel, read(x) + like(x)


@model("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(grad: Tensor, output: Tensor, *_: Any) -> Count:
    """4."""
    return 4 * grad.numel, read(grad, output) + like(grad)
