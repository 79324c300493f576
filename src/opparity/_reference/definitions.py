"""The formulas in PyTorch's manual. A subject that follows one rounds as it does, though eager may use a better one."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._reference.tape import Node

Tensor = torch.Tensor


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * ((x * input_scale).exp() - 1))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (1 + (x * beta).exp()).log() / beta)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    return (x / y).floor() if rounding_mode == "floor" else torch.div(x, y, rounding_mode=rounding_mode)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "div": _divide,
    "elu": _elu,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "log_sigmoid_forward": lambda x: (1 / (1 + (-x).exp())).log(),
    "logaddexp": lambda x, y: (x.exp() + y.exp()).log(),
    "logaddexp2": lambda x, y: (x.exp2() + y.exp2()).log2(),
    "logcumsumexp": lambda x, dim: x.exp().cumsum(dim).log(),
    "mish": lambda x: x * _softplus(x, 1, math.inf).tanh(),
    "softplus": _softplus,
}
"""By ATen name, each for the operator's first result. `remainder` is defined as Python's modulus, so its
formula excuses only small errors, which the audit sees to."""


def formula_of(node: Node) -> Callable[..., Tensor] | None:
    plain_division = node.semantics.name == "div" and node.arguments.get("rounding_mode") is None
    return FORMULAS.get(node.semantics.name) if is_in_the_manual(node) and not plain_division else None


def is_in_the_manual(node: Node) -> bool:
    """Other namespaces, and the forms that take lists, reuse its names with other arguments."""
    name = private.op_name(node.op)
    return name.startswith("aten::") and "_foreach_" not in name
