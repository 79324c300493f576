"""Calls for which PyTorch's manual defines no result, so that eager's is only one choice among several."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from opparity import _torch_private as private
from opparity._aten.precision import inexact
from opparity._aten.semantics import argument
from opparity._cases.case import leaves
from opparity._reference.definitions import formula_of, is_in_the_manual
from opparity._reference.invoking import Arguments, invoke
from opparity._reference.tape import Node

Tensor = torch.Tensor
_TERMS_OVER_RESULT = 1024
_LEAST_VARIANCE = 1e-12
"""What the kernel puts in place of a smaller `p * (1 - p)`. The manual does not mention it."""


class _Call(NamedTuple):
    node: Node
    arguments: Arguments
    tensors: list[Tensor]
    returned: bool
    """Whether a result of it is one of the case's outputs."""

    @property
    def first(self) -> Tensor:
        return self.tensors[0]

    @property
    def dtype(self) -> torch.dtype:
        return next(ref.dtype for ref in self.node.results if ref)

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max if inexact(self.dtype) else math.inf


def open_question(node: Node, arguments: Arguments, returned: bool) -> str | None:
    """Why the manual does not say what this call returns, if it does not."""
    call, name = _Call(node, arguments, leaves(arguments, Tensor), returned), node.semantics.name
    if not (call.tensors and is_in_the_manual(node)):
        return None
    reasons = (reason for names, applies, reason in _RULES if re.fullmatch(names, name) and applies(call))
    return next((reason.format(name) for reason in reasons), None)


def picks_among_ties(node: Node, arguments: Arguments) -> bool:
    """Whether a pooling window or a running extreme holds its value twice. The manual names no winner for those."""
    picks = re.fullmatch(r".*max_pool\dd(_with_indices)?|cum(max|min)", node.semantics.name)
    if not (picks and len(node.results) == 2 and is_in_the_manual(node)):
        return False
    values = arguments["self"]
    ranks = values.unique(return_inverse=True)[1].double()
    order = torch.arange(values.numel(), dtype=torch.float64).view(values.shape) / (2 * values.numel() + 1)
    wide = {name: v.double() for name, v in arguments.items() if isinstance(v, Tensor) and v.is_floating_point()}
    pure = replace(node, op=private.functional_form(node.op) or node.op, written=())
    operands = private.without_outs(node.op, arguments | wide)
    first, last = (invoke(pure, operands | {"self": ranks + sign * order})[1] for sign in (-1, 1))
    return not torch.equal(first, last)


def _first_has_nan(call: _Call) -> bool:
    return bool(call.first.isnan().any())


def _has_nan(call: _Call) -> bool:
    return any(tensor.isnan().any() for tensor in call.tensors)


def _is_near_overflow(call: _Call) -> bool:
    return bool((invoke(call.node, call.arguments)[0].abs() > call.largest / _TERMS_OVER_RESULT).any())


def _formula_disagrees(call: _Call) -> bool:
    node, formula = call.node, formula_of(call.node)
    if formula is None or not node.semantics.pointwise:
        return False
    operands = private.without_outs(node.op, call.arguments)
    if not (infinite := [tensor.isinf() for tensor in leaves(operands, Tensor) if tensor.isinf().any()]):
        return False
    documented, actual = invoke(replace(node, written=()), operands, formula)[0], invoke(node, call.arguments)[0]
    differs = ~documented.to(actual.dtype).isclose(actual, equal_nan=True)
    return any(bool((differs & where).any()) for where in infinite)


def _quotient_underflows(call: _Call) -> bool:
    if not (formula_of(call.node) and call.dtype.is_floating_point):
        return False
    quotient = torch.as_tensor(call.arguments["self"]).double() / call.arguments["other"]
    return bool(((quotient < 0) & (quotient > -torch.finfo(call.dtype).tiny)).any())


def _divides_integers_by_zero(call: _Call) -> bool:
    base, exponent = (torch.as_tensor(argument(call.node.op, call.arguments, name)) for name in ("self", "exponent"))
    whole = not any(value.is_floating_point() or value.is_complex() for value in (base, exponent))
    return whole and bool(((base == 0) & (exponent < 0)).any())


def _picks_among_nans(call: _Call) -> bool:
    positions = call.node.semantics.exact and any(ref and ref.dtype == torch.int64 for ref in call.node.results)
    return positions and bool(call.first.isnan().sum() > 1)


def _exp_alone_overflows(call: _Call) -> bool:
    edge, size = math.log(call.largest), call.first.real.double().abs()
    return bool(((size > edge - 1) & (size < edge + 1)).any())


def _scaling_overflows(call: _Call) -> bool:
    decimals = call.arguments.get("decimals", 0)
    return bool(decimals and (call.first.double().abs().nan_to_num(0, 0, 0) * 10.0**decimals > call.largest).any())


def _counts_nan(call: _Call) -> bool:
    order = call.arguments.get("p", call.arguments.get("ord"))
    # A distance subtracts first, so two infinities make a NaN.
    return isinstance(order, int | float) and order == 0 and not all(tensor.isfinite().all() for tensor in call.tensors)


def _probability_is_clamped(call: _Call) -> bool:
    probability = call.arguments["self"]
    return bool((probability * (1 - probability) < _LEAST_VARIANCE).any())


def _scaled_axes(call: _Call) -> list[tuple[float, int, int]]:
    """Each scale that is given, with the size of its axis before and after."""
    given = [p.name for p in private.parameters(call.node.op) if p.name.startswith("scales")]
    result = next(ref for ref in call.node.results if ref)
    axes = zip(map(call.arguments.get, given), call.first.shape[2:], result.shape[2:], strict=False)
    return [(scale, before, after) for scale, before, after in axes if scale is not None]


def _scale_keeps_a_size(call: _Call) -> bool:
    return any(scale != 1 and before == after > 1 for scale, before, after in _scaled_axes(call))


def _scale_contradicts_a_size(call: _Call) -> bool:
    return any(math.floor(before * scale) != after for scale, before, after in _scaled_axes(call))


_RULES: tuple[tuple[str, Callable[[_Call], bool], str], ...] = (
    # These are defined for operands below, at and above some bound, and NaN is none of them.
    ("sign|sgn|heaviside|hardshrink|softshrink|threshold", _first_has_nan, "PyTorch does not define {} of NaN"),
    (".*polynomial.*", _has_nan, "for NaN, PyTorch's polynomials return uninitialised memory in every dtype"),
    (
        ".*polynomial.*",
        _is_near_overflow,
        "whether a polynomial overflows this near the limit depends on how its recurrence is written",
    ),
    ("signbit|copysign|hash_tensor", _has_nan, "NaN has no defined sign or bits"),
    ("searchsorted|bucketize", _has_nan, "NaN has no defined place among sorted values"),
    # A composite that sorts, such as nanquantile, may have a rule for NaN of its own.
    (
        "sort|topk|kthvalue",
        lambda call: call.returned and _first_has_nan(call),
        "NaN has no defined place among sorted values",
    ),
    (
        ".*bessel.*|(special_)?i[01]",
        lambda call: bool(call.first.isinf().any()),
        "at infinity, PyTorch's Bessel functions give NaN where other libraries give the limit",
    ),
    (
        "fractional_max_pool.*",
        lambda call: call.node.arguments["self"].dtype.itemsize == 2,
        "in half precision, rounding decides where a fractional window starts",
    ),
    (r".*avg_pool\dd", lambda call: not inexact(call.dtype), "PyTorch does not define how an integer average rounds"),
    ("div|floor_divide", _quotient_underflows, "the manual's formula floors a quotient that has underflowed to zero"),
    (
        "multi.*margin_loss.*|_prelu_kernel.*",
        lambda call: not all(tensor.isfinite().all() for tensor in call.tensors),
        "PyTorch does not define whether a non-finite term counts on the flat side of a hinge",
    ),
    (
        "binary_cross_entropy_backward",
        _probability_is_clamped,
        "PyTorch does not define the gradient of a cross entropy at a probability of 0 or 1",
    ),
    ("pow", _divides_integers_by_zero, "PyTorch does not define a negative power of the integer 0"),
    (".*(max|min|median).*", _picks_among_nans, "PyTorch does not define which of several NaNs is the extreme one"),
    ("sinh|cosh", _exp_alone_overflows, "PyTorch's manual lets {} overflow where exp does"),
    ("round", _scaling_overflows, "PyTorch's manual lets round overflow when it scales by its decimals"),
    (".*(dist|dist_forward|norm)", _counts_nan, "PyTorch does not define whether a norm of order 0 counts NaN"),
    (
        "_(log_)?softmax",
        lambda call: bool(call.first.isposinf().any()),
        "beside an infinity, the manual's formula for softmax gives 0 and PyTorch's kernel NaN",
    ),
    (
        r"_?upsample_.*\dd(_aa)?",
        _scale_keeps_a_size,
        "where a scale leaves an axis its size, PyTorch's manual resamples it and some of its kernels copy it",
    ),
    (
        r"_?upsample_.*\dd(_aa)?",
        _scale_contradicts_a_size,
        "PyTorch does not define resampling by a scale that does not lead to the output's size",
    ),
    (
        r"_upsample_.*_aa(_backward)?",
        lambda call: call.arguments["align_corners"],
        "with antialiasing, PyTorch's kernel does not align the corners as its manual says",
    ),
    (".*", _formula_disagrees, "at an infinity, the manual's formula for {} and PyTorch's kernel disagree"),
)
"""The ATen names, the test of a call, and the reason."""
