"""What PyTorch's manual promises, where that is less than its kernels deliver.

A subject that follows the manual's formula rounds as that formula does, though eager may use a better one. And where
the manual defines no result, eager's is only one choice among several.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import leaves
from opparity._judge.invoking import Arguments, invoke
from opparity._judge.precision import inexact
from opparity._judge.semantics import argument
from opparity._judge.tape import Node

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
"""By ATen name, each for the operator's first result. `remainder` is defined as Python's modulus, so it has none."""

_BY_CASES = ("sign", "sgn", "heaviside", "hardshrink", "softshrink", "threshold")
"""Defined for operands below, at and above some bound, and NaN is none of them."""
_HINGED = re.compile("multi.*margin_loss|_prelu_kernel")
_TERMS_OVER_RESULT = 1024
_READING_NAN = ("signbit", "copysign", "searchsorted", "bucketize", "hash_tensor")
_BESSEL = re.compile(r"bessel|^(special_)?i[01]$")
_EARLY_OVERFLOW = ("sinh", "cosh")


def formula_of(node: Node) -> Callable[..., Tensor] | None:
    plain_division = node.semantics.name == "div" and node.arguments.get("rounding_mode") is None
    return FORMULAS.get(node.semantics.name) if _is_in_the_manual(node) and not plain_division else None


def _is_in_the_manual(node: Node) -> bool:
    """Other namespaces, and the forms that take lists, reuse its names with other arguments."""
    name = private.op_name(node.op)
    return name.startswith("aten::") and "_foreach_" not in name


def open_question(node: Node, arguments: Arguments) -> str | None:
    """Why the manual does not say what this call returns, if it does not."""
    name, tensors = node.semantics.name, leaves(arguments, Tensor)
    if not (tensors and _is_in_the_manual(node)):
        return None
    first = tensors[0]
    if name in _BY_CASES and first.isnan().any():
        return f"PyTorch does not define {name} of NaN"
    if node.semantics.recurrence and any(tensor.isnan().any() for tensor in tensors):
        return "for NaN, PyTorch's polynomials return uninitialised memory in every dtype"
    if node.semantics.recurrence and (invoke(node, arguments)[0].abs() > _largest(node) / _TERMS_OVER_RESULT).any():
        return "whether a polynomial overflows this near the limit depends on how its recurrence is written"
    if name in _READING_NAN and any(tensor.isnan().any() for tensor in tensors):
        return "NaN has no defined sign or bits, and no defined place among sorted values"
    if _BESSEL.search(name) and first.isinf().any():
        return "at infinity, PyTorch's Bessel functions give NaN where other libraries give the limit"
    if name.startswith("fractional_max_pool") and node.arguments["self"].dtype.itemsize == 2:
        return "in half precision, rounding decides where a fractional window starts"
    if name in ("div", "floor_divide") and formula_of(node) and _quotient_underflows(node, arguments):
        return "the manual's formula floors a quotient that has underflowed to zero"
    if _HINGED.match(name) and not all(tensor.isfinite().all() for tensor in tensors):
        return "PyTorch does not define whether a non-finite term counts on the flat side of a hinge"
    if name == "pow" and _divides_integers_by_zero(node, arguments):
        return "PyTorch does not define a negative power of the integer 0"
    if _returns_positions(node) and first.isnan().sum() > 1:
        return "PyTorch does not define which of several NaNs is the extreme one"
    if name in _EARLY_OVERFLOW and _exp_alone_overflows(node, first):
        return f"PyTorch's manual lets {name} overflow where exp does"
    if name == "round" and _scaling_overflows(node, first, arguments.get("decimals", 0)):
        return "PyTorch's manual lets round overflow when it scales by its decimals"
    if node.semantics.pointwise and _formula_disagrees(node, arguments):
        return f"at an infinity, the manual's formula for {name} and PyTorch's kernel disagree"
    return None


def _formula_disagrees(node: Node, arguments: Arguments) -> bool:
    operands = private.without_outs(node.op, arguments)
    formula = formula_of(node)
    infinite = [tensor.isinf() for tensor in leaves(operands, Tensor) if formula and tensor.isinf().any()]
    if not infinite:
        return False
    documented, actual = invoke(replace(node, written=()), operands, formula)[0], invoke(node, arguments)[0]
    differs = ~documented.to(actual.dtype).isclose(actual, equal_nan=True)
    return any(bool((differs & where).any()) for where in infinite)


def _quotient_underflows(node: Node, arguments: Arguments) -> bool:
    dtype = next(ref.dtype for ref in node.results if ref)
    if not dtype.is_floating_point:
        return False
    quotient = torch.as_tensor(arguments["self"]).double() / arguments["other"]
    return bool(((quotient < 0) & (quotient > -torch.finfo(dtype).tiny)).any())


def _divides_integers_by_zero(node: Node, arguments: Arguments) -> bool:
    base, exponent = (torch.as_tensor(argument(node.op, arguments, name)) for name in ("self", "exponent"))
    whole = not any(value.is_floating_point() or value.is_complex() for value in (base, exponent))
    return whole and bool(((base == 0) & (exponent < 0)).any())


def _returns_positions(node: Node) -> bool:
    extreme = "max" in node.semantics.name or "min" in node.semantics.name or "median" in node.semantics.name
    return extreme and node.semantics.exact and any(ref and ref.dtype == torch.int64 for ref in node.results)


def _exp_alone_overflows(node: Node, values: Tensor) -> bool:
    edge, size = math.log(_largest(node)), values.real.double().abs()
    return bool(((size > edge - 1) & (size < edge + 1)).any())


def _scaling_overflows(node: Node, values: Tensor, decimals: int) -> bool:
    return bool(decimals) and bool((values.double().abs().nan_to_num(0, 0, 0) * 10.0**decimals > _largest(node)).any())


def _largest(node: Node) -> float:
    dtype = next(ref.dtype for ref in node.results if ref)
    return torch.finfo(dtype).max if inexact(dtype) else math.inf
