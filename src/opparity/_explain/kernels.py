"""Names for ATen calls that are the same for every spelling of one kernel, and differ between its modes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import leaves

_PLUMBING = re.compile(r"clone|to_copy|copy|where|masked_fill|fill|zero|unsafe_view|local_scalar_dense|new_.*|.*_like")
_SPELLING = re.compile(
    r"^_+|_+$|^special_|^linalg_|^native_|\dd(?=_|$)|_with_indices|_legit.*|_copy$|_forward$|_[cr]2[cr]$"
)
_SIBLINGS = re.compile(
    r"^shifted_(?=cheby)|(?<=chebyshev_polynomial)_\w$|(?<=^bessel)_\w\d$|^modified_bessel_(?=i)|(?<=i)[01]$"
)
"""Functions that are written from one template."""
_ONE_KERNEL = dict.fromkeys(("amax", "amin", "aminmax", "min"), "max") | {"argmin": "argmax", "cummin": "cummax"}
_ONE_KERNEL |= {"diag": "diagonal", "remainder": "fmod", "logaddexp2": "logaddexp", "fused_adamw": "fused_adam"}
_ONE_KERNEL |= {"minimum": "maximum", "fmin": "fmax", "clamp_min": "clamp", "clamp_max": "clamp", "nanmedian": "median"}
_ONE_KERNEL |= {"triu": "tril", "sub": "add", "rsub": "add", "var_mean": "var", "std": "var", "std_mean": "var"}
_ONE_KERNEL |= {"bmm": "mm"}
_CONVENTIONS = {
    "order": "gt ge lt le",
    "truth": "all any logical_and logical_or logical_xor logical_not count_nonzero bool",
    "extreme": "max maximum argmax cummax sort topk kthvalue median clamp relu celu hardtanh threshold "
    "max_pool adaptive_max_pool",
}
_CONVENTION_OF = {name: convention for convention, names in _CONVENTIONS.items() for name in names.split()}
_LOSS = re.compile(r"(?!nll|ctc)\w+_loss|binary_cross_entropy")
_FACTORS = ("alpha", "beta", "value", "p", "ord", "ignore_index", "padding_idx")
_NO_MODE = ("keepdim", "forward", "onesided", "descending", "largest", "sorted")
"""These choose between mirror images of one algorithm."""


def name_of(op: Any) -> str:
    name = _SPELLING.sub("", _SPELLING.sub("", private.op_name(op).partition("::")[2]))
    return _ONE_KERNEL.get(name) or _SIBLINGS.sub("", name)


def described(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The kernel with the modes that it is given."""
    arguments = private.by_name(op, args, kwargs)
    return "bool" if _casts_to_bool(op, kwargs) else " ".join([name_of(op), *_modes(op, arguments)])


def convention_of(kernel: str) -> str:
    """What a comparison makes of NaN or infinity is one decision of a backend's, however many kernels compare."""
    return _CONVENTION_OF.get(kernel.partition(" ")[0], kernel)


def sharding_rules(calls: Sequence[str]) -> list[str]:
    """Losses are sharded by one rule for each reduction. In a network, the first layer that mixes channels fails."""
    for layer in ("convolution", "batch_norm"):
        if any(call.startswith(layer) for call in calls):
            return [layer]
    reductions = [word for call in calls if _LOSS.match(call) for word in call.split() if word.startswith("reduction")]
    return [f"loss {reductions[0]}"] if reductions else list(calls)


def is_idle(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it only hands values on. A module's count of its batches is no part of its work either."""
    counts = all(not t.ndim and t.dtype == torch.int64 for t in leaves((args, kwargs), torch.Tensor))
    return bool(op.is_view or _PLUMBING.fullmatch(name_of(op)) or counts) and not _casts_to_bool(op, kwargs)


def _casts_to_bool(op: Any, kwargs: Mapping[str, Any]) -> bool:
    return private.op_name(op) == "aten::_to_copy" and kwargs.get("dtype") == torch.bool


def _modes(op: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    for parameter in private.parameters(op):
        value = arguments.get(parameter.name, parameter.default)
        if parameter.name in _NO_MODE or value is None or value is False or value == "":
            continue
        if isinstance(value, bool | str) or (type(value) is int and re.search("mode|reduction", parameter.name)):
            yield f"{parameter.name}={value}"
        elif parameter.name.endswith("_override") or (parameter.name in _FACTORS and value != parameter.default):
            yield parameter.name
