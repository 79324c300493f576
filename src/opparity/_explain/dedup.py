"""The keys under which the causes of two catalog entries count as one.

Aliases, methods, modules and masked forms all end in the same ATen call. So a cause is known by that call, by how the
result is wrong, and by those conditions of its trigger that do not depend on how the call was spelled.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.values import values_of
from opparity._checks.outcome import DROPS_NAN, GENERAL_MANNERS, GIVES_NAN, Failure, Mismatch
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import execute_alone
from opparity._checks.subject import Subject
from opparity._core.known import DEATHS
from opparity._core.vocabulary import Check
from opparity._explain import edits, kernels
from opparity._explain.conditions import Trigger
from opparity._explain.culprits import Culprit

_NON_FINITE = ("nan", "inf", "special")
_INCIDENTAL = ("values", "zero", "negative", "ties", "large", "small", "mean", "float", "integer", "complex")
"""Which of these a trigger names depends on where shrinking happened to stop."""
_SPECIFIC_WORDS = 6
_COMPARED = 140
"""A long message is cut short, at a place that depends on the names and figures in it."""


def general_key(failure: Failure) -> tuple[str, ...] | None:
    """A key for a failure that speaks for itself, whichever operator met it."""
    mismatch = failure.mismatch
    if mismatch.manner in GENERAL_MANNERS:
        return (mismatch.manner,)
    if mismatch.symptom in DEATHS:
        return None
    said = complaint(mismatch)
    if re.search(r"\d|shape|size", mismatch.error.partition("; ")[0]):
        # A wrong sharding rule raises whatever a kernel says of the wrong shapes, often on one rank alone.
        specific = len(said.split()) >= _SPECIFIC_WORDS and not failure.ran.placement
    else:
        specific = len(said.split()) >= _SPECIFIC_WORDS / 2
    return ("raises", said[:_COMPARED]) if specific else None


def abort_key(failure: Failure, family: str) -> tuple[str, ...] | None:
    """One cause for the operators of a family that a failed assertion aborts. Other families may use the same words."""
    said = complaint(failure.mismatch)[:_COMPARED]
    return ("aborts", family, said) if said and failure.mismatch.symptom in DEATHS else None


def complaint(mismatch: Mismatch) -> str:
    """What the exception says, without its figures and names, and once if it is repeated for each axis."""
    return re.sub(r"\([\d, ]+\)|\d+|'[^']*'|\[.*?\]", "", mismatch.error.partition("; ")[0])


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
    left_out = (_NON_FINITE if mismatch.manner else ()) + (() if with_keywords else ("keyword",))
    return str(check), symptom, mismatch.manner, _category(failure.ran.dtype), *_conditions(trigger, left_out)


def culprit_key(culprit: Culprit, failure: Failure, trigger: Trigger) -> tuple[str, ...]:
    """The same whether the call was made directly or inside a composite, whose trigger speaks of other operands."""
    left_out = (*_NON_FINITE, "keyword", "frozen", "method", "fused")
    kernel = kernels.convention_of(culprit.kernel) if culprit.operands else culprit.kernel
    # What turns an infinity into NaN also spreads a NaN, and makes one of a finite operand that overflows on the way.
    # What loses one NaN loses the one from inf - inf.
    manner = failure.mismatch.manner
    operands = (
        GIVES_NAN if manner == GIVES_NAN else "nan" if culprit.operands and manner == DROPS_NAN else culprit.operands
    )
    # A step that overflows does so sooner in half precision.
    kind = _category(torch.float32 if "large" in trigger.key and _category(culprit.dtype) == "half" else culprit.dtype)
    return kernel, operands or kind, *_conditions(trigger, left_out)


def sharding_key(culprit: Culprit | None, calls: Callable[[], tuple[str, ...]]) -> tuple[str, ...] | None:
    """One cause for each rule, since whether a wrong rule gives an error, a crash or a wrong value is chance."""
    rules = kernels.sharding_rules([culprit.kernel]) if culprit else calls()
    return ("sharding rule", *rules) if len(rules) == 1 else None


def drops_list_update(failure: Failure, calls: Callable[[], tuple[str, ...]]) -> bool:
    """Whether an input came back as it went in, past `foreach` calls. A converter that loses their writes loses all."""
    mismatch = failure.mismatch
    if not mismatch.values or failure.ran.huge:
        return False
    alike = (tensor for tensor in failure.ran.tensors.values() if tensor.shape == mismatch.shape)
    unchanged = any(
        complex(values_of(tensor)[mismatch.index].item()) == complex(mismatch.values[0]) for tensor in alike
    )
    return unchanged and any(call.startswith("foreach") for call in calls())


def _conditions(trigger: Trigger, left_out: tuple[str, ...]) -> list[str]:
    kept = (key for key in trigger.key if key.partition(" ")[0] not in (*_INCIDENTAL, *left_out))
    return sorted(
        {key.partition(" ")[0] if key.startswith(("layout", "placed", *_NON_FINITE)) else key for key in kept}
    )


def _category(dtype: torch.dtype | None) -> str:
    """Shrinking ends in float32 wherever it can, so another kind of dtype is part of the cause."""
    if dtype is None or dtype.is_floating_point:
        return "half" if dtype in (torch.float16, torch.bfloat16) else "float"
    return "complex" if dtype.is_complex else "integer"


def calls_of(subject: Subject, case: Case, device: str) -> tuple[str, ...]:
    """The ATen operators that do the case's work, each with the modes that it is given. Empty if it cannot be run."""
    plain = edits.without_backward(case)
    try:
        run = stage(subject, subject.reference, plain, InputBuffers.of(plain), CallConvention(device=device))
        with warnings.catch_warnings(action="ignore"), _Calls() as calls:
            execute_alone(run, case.seed)
    except Exception:
        return ()
    found = sorted(calls.working or calls.others)
    return tuple(kernels.sharding_rules(found) if case.placement else found)


class _Calls(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.working: set[str] = set()
        self.others: set[str] = set()

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kernels.name_of(op) != "detach" and not private.op_name(op).startswith("profiler::"):
            calls = self.others if kernels.is_idle(op, args, kwargs) else self.working
            calls.add(kernels.described(op, args, kwargs))
        return op(*args, **kwargs)
