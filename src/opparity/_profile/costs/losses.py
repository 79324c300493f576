"""FLOPs per element of the input, the reduction included. Losses that are not listed appear as their parts."""

import math
from typing import Any

from opparity._profile.arguments import Tensor, tensors
from opparity._profile.costs.model import UNKNOWN, Count, declare, like, model, read


def _result(x: Tensor, elements: int, reduction: int) -> float:
    """PyTorch numbers the reductions none, mean, sum."""
    return x.itemsize * (1 if reduction else elements)


def _elementwise(name: str, flops: int, backward_flops: int | None, reduction: int) -> None:
    """`reduction` is that argument's place. Those between it and the target are weights."""

    def forward(*arguments: Any) -> Count:
        x, weights = arguments[0], len(tensors(arguments[2:reduction]))
        return (flops + weights) * x.numel, read(arguments[:reduction]) + _result(x, x.numel, arguments[reduction])

    def backward(grad: Tensor, *arguments: Any) -> Count:
        x, weights = arguments[0], len(tensors(arguments[2:reduction]))
        return ((backward_flops or 0) + weights) * x.numel, read(grad, arguments[:reduction]) + like(x)

    weighted = ", and 1 for each weight." if reduction > 2 else "."
    declare(name, forward, f"{flops}{weighted}")
    if backward_flops is not None:
        declare(f"{name}_backward", backward, f"{backward_flops}{weighted}")


_elementwise("mse_loss", 3, 3, reduction=2)
_elementwise("smooth_l1_loss", 6, 5, reduction=2)
_elementwise("huber_loss", 6, 5, reduction=2)
_elementwise("soft_margin_loss", 5, 6, reduction=2)
_elementwise("binary_cross_entropy", 8, 5, reduction=3)
_elementwise("binary_cross_entropy_with_logits", 9, None, reduction=4)


@model("nll_loss_forward nll_loss2d_forward")
def nll(x: Tensor, target: Tensor, weight: Any, reduction: int, *_: Any) -> Count:
    """2 per target. Only the chosen class of each is read."""
    return 2 * target.numel, read(target, weight) + target.numel * x.itemsize + _result(x, target.numel, reduction)


@model("nll_loss_backward nll_loss2d_backward")
def nll_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Any, *_: Any) -> Count:
    """2 per target. The whole gradient is written."""
    return 2 * target.numel, read(grad, target, weight) + like(x)


@model("multi_margin_loss")
def margin(x: Tensor, target: Tensor, _p: int, _margin: float, weight: Any, reduction: int, *_: Any) -> Count:
    """4."""
    return 4 * x.numel, read(x, target, weight) + _result(x, target.numel, reduction)


@model("multi_margin_loss_backward")
def margin_backward(grad: Tensor, x: Tensor, *rest: Any) -> Count:
    """5."""
    return 5 * x.numel, read(grad, x, rest[:4]) + like(x)


@model("multilabel_margin_loss_forward")
def multilabel(x: Tensor, target: Tensor, reduction: int, *_: Any) -> Count:
    """4, which is for one label a sample: how many there are is in the values."""
    return 4 * x.numel, read(x, target) + like(x) + _result(x, math.prod(x.shape[:-1]), reduction)


@model("multilabel_margin_loss_backward")
def multilabel_backward(grad: Tensor, x: Tensor, *rest: Any) -> Count:
    """5, for one label a sample."""
    return 5 * x.numel, read(grad, x, rest[:3]) + like(x)


def _states(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any) -> float:
    if isinstance(input_lengths, tuple) and not isinstance(input_lengths, Tensor):
        return sum(steps * (2 * labels + 1) for steps, labels in zip(input_lengths, target_lengths, strict=True))
    if isinstance(input_lengths, Tensor):
        return log_probs.shape[0] * (2 * targets.numel + log_probs.shape[1])
    return UNKNOWN


@model("_ctc_loss")
def ctc(log_probs: Tensor, targets: Tensor, *rest: Any) -> Count:
    """13 per state, with steps · (2 · labels + 1) states a sample. Lengths held in tensors count as the longest."""
    states = _states(log_probs, targets, *rest[:2])
    return 13 * states, read(log_probs, targets) + (states + log_probs.shape[1]) * log_probs.itemsize


@model("_ctc_loss_backward")
def ctc_backward(grad: Tensor, log_probs: Tensor, targets: Tensor, *rest: Any) -> Count:
    """19 per state, and 6 per element."""
    flops = 19 * _states(log_probs, targets, *rest[:2]) + 6 * log_probs.numel
    return flops, read(grad, log_probs, targets, rest[2:4]) + like(log_probs)


@model("_cudnn_ctc_loss miopen_ctc_loss")
def ctc_with_gradient(log_probs: Tensor, targets: Tensor, *rest: Any) -> Count:
    """Both of the above, since it computes the gradient too."""
    flops = 32 * _states(log_probs, targets, *rest[:2]) + 6 * log_probs.numel
    return flops, read(log_probs, targets) + like(log_probs)
