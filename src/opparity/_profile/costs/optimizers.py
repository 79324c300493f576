"""Fused steps, per element of the parameters. Other steps appear as their parts, and a `_foreach_` operator costs the
sum of the plain operator over its lists.
"""

from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, like, model, read

Tensors = tuple[Tensor, ...]


def _step(flops: int, parameters: Tensors, grads: Tensors, *state: Any) -> Count:
    return flops * sum(p.numel for p in parameters), read(parameters, grads, state) + like(parameters, state)


@model("_fused_adam _fused_adamw")
def adam(parameters: Tensors, grads: Tensors, *rest: Any) -> Count:
    """13, with 2 more for weight decay and 1 for AMSGrad."""
    return _step(13 + 2 * bool(rest[7]) + bool(rest[9]), parameters, grads, *rest[:3])


@model("_fused_sgd")
def sgd(parameters: Tensors, grads: Tensors, buffers: Any, decay: float, momentum: float, *rest: Any) -> Count:
    """2, with 2 more for weight decay, 3 for momentum and 2 for Nesterov's."""
    return _step(2 + 2 * bool(decay) + 3 * bool(momentum) + 2 * bool(rest[2]), parameters, grads, buffers)


@model("_fused_adagrad")
def adagrad(parameters: Tensors, grads: Tensors, sums: Any, *rest: Any) -> Count:
    """7, with 2 more for weight decay."""
    return _step(7 + 2 * bool(rest[3]), parameters, grads, sums)


@model("_amp_foreach_non_finite_check_and_unscale")
def unscale(grads: Tensors, *_: Any) -> Count:
    """2."""
    return _step(2, grads, ())
