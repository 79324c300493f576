"""What makes the causes of two catalog entries one cause.

Aliases, methods, modules and masked forms all end in the same ATen call. So a cause is known by that call, by how the
result is wrong, and by those conditions of its trigger that do not depend on how the call was spelled.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import Case, leaves
from opparity._cases.material import Material
from opparity._checks.outcome import GENERAL_MANNERS, Failure
from opparity._checks.reference import Way, stage
from opparity._checks.runs import execute_alone
from opparity._checks.subject import Subject
from opparity._core.vocabulary import Check
from opparity._explain import edits
from opparity._explain.conditions import Trigger

_PLUMBING = re.compile(r"clone|to_copy|copy|where|masked_fill|fill|zero|unsafe_view|local_scalar_dense|new_.*|.*_like")
_SPELLING = re.compile(r"^_+|_+$|^special_|^linalg_|^native_|\dd(?=_|$)|_with_indices|_legit.*|_copy$")
_ONE_KERNEL = dict.fromkeys(("amax", "amin", "aminmax", "min"), "max") | {"argmin": "argmax", "cummin": "cummax"}
_ONE_KERNEL |= {"minimum": "maximum", "fmin": "fmax", "clamp_min": "clamp", "clamp_max": "clamp", "nanmedian": "median"}
_TELLING_VALUES = ("nan", "inf", "large", "small", "mean", "special")
_INCIDENTAL = ("values", "zero", "negative", "ties", "float", "integer", "complex")
"""Which of these a trigger names depends on where shrinking happened to stop."""
_FACTORS = ("alpha", "beta", "value", "p", "ord", "ignore_index", "padding_idx")
_SPECIFIC_WORDS = 6


def general_key(failure: Failure) -> tuple[str, ...] | None:
    """A key for a failure that speaks for itself, whichever operator met it."""
    mismatch = failure.mismatch
    if mismatch.manner in GENERAL_MANNERS:
        return (mismatch.manner,)
    said = re.sub(r"\d+|'[^']*'|\[.*?\]", "", mismatch.message.partition("raises ")[2].rpartition(", but")[0])
    # A wrong sharding rule raises whatever a kernel says of the wrong shapes.
    specific = mismatch.raises and len(said.split()) >= _SPECIFIC_WORDS and not failure.ran.placement
    return ("raises", said) if specific else None


def manner_of(failure: Failure, trigger: Trigger, with_keywords: bool) -> tuple[str, ...]:
    """Without the names of tensors. Where the manner of an error is known, it stands for the values that cause it."""
    mismatch = failure.mismatch
    check, symptom = mismatch.kind
    if any(key.startswith("placed") for key in trigger.key) and not symptom.endswith("value"):
        # Which of an error, a wrong shape, a crash and a hang comes of mismatched shards is chance.
        return ("shards do not fit",)
    if symptom == "input value":
        # An in-place form shows in its receiver what the function shows in its result.
        check, symptom = Check.FORWARD, "output value"
    left_out = (*_INCIDENTAL, *_TELLING_VALUES * bool(mismatch.manner), *("keyword",) * (not with_keywords))
    kept = (key for key in trigger.key if key.partition(" ")[0] not in left_out)
    words = {key.partition(" ")[0] if key.startswith(("layout", "placed", *_TELLING_VALUES)) else key for key in kept}
    return str(check), symptom, mismatch.manner, _category(failure.ran.dtype), *sorted(words)


def _category(dtype: torch.dtype | None) -> str:
    """Shrinking ends in float32 wherever it can, so another kind of dtype is part of the cause."""
    if dtype is None or dtype.is_floating_point:
        return "half" if dtype in (torch.float16, torch.bfloat16) else "float"
    return "complex" if dtype.is_complex else "integer"


def calls_of(subject: Subject, case: Case, device: str) -> tuple[str, ...]:
    """The ATen operators that do the case's work, each with the modes that it is given. Empty if it cannot be run."""
    plain = edits.without_backward(case)
    try:
        run = stage(subject, subject.reference, plain, Material.of(plain), Way(device=device))
        with warnings.catch_warnings(action="ignore"), _Calls() as calls:
            execute_alone(run, case.seed)
    except Exception:
        return ()
    finally:
        subject.restore()
    return tuple(sorted(calls.working or calls.others))


class _Calls(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.working: set[str] = set()
        self.others: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _SPELLING.sub("", _SPELLING.sub("", private.op_name(op).partition("::")[2]))
        arguments = dict(zip((p.name for p in private.parameters(op)), args, strict=False)) | kwargs
        tensors = leaves(arguments, torch.Tensor)
        # A module's count of its batches is no part of its work.
        idle = op.is_view or _PLUMBING.fullmatch(name) or all(not t.ndim and t.dtype == torch.int64 for t in tensors)
        if name != "detach":
            words = " ".join([_ONE_KERNEL.get(name, name), *_modes(op, arguments)])
            (self.others if idle else self.working).add(words)
        return op(*args, **kwargs)


def _modes(op: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    for parameter in private.parameters(op):
        value = arguments.get(parameter.name, parameter.default)
        if parameter.name == "keepdim" or value is None or value is False or value == "":
            continue
        if isinstance(value, bool | str) or (type(value) is int and re.search("mode|reduction", parameter.name)):
            yield f"{parameter.name}={value}"
        elif parameter.name.endswith("_override") or (parameter.name in _FACTORS and value != parameter.default):
            yield parameter.name
