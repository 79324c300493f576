"""Exceptions: the `errors` check, and what it means when the subject raises on a valid call."""

import inspect
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

import torch

from opparity._cases.case import Case
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, LiveReference
from opparity._checks.runs import BackwardError
from opparity._checks.subject import Subject
from opparity._core.errors import out_of_memory, summary
from opparity._core.vocabulary import Check, Status
from opparity._targets.base import Unsupported

# Backends word these as they like, and rarely as NotImplementedError.
_DECLINED = re.compile(
    r"not implemented for|not currently (implemented|supported)|doesn't support float64|is not supported on|"
    r"Tensor is not supported|not supported for [A-Z]\w+|backward can only be called in training mode|"
    r"to be on cpu, but it's on|check_fast_path_restrictions|"
    r"derivative for .* is not implemented|does not currently support double backward|@once_differentiable|"
    r"compiled with non-empty donated buffers|"
    r"^apply\(\) takes no keyword arguments"
)
_ASSERTING = ("cuda", "xpu")
_STRANGE_KEYWORD = re.compile(r"got an unexpected keyword argument '(\w+)'")
_NO_BACKWARD = re.compile(r"no autograd formula|grad.* not (supported|implemented)|not support.* grad", re.IGNORECASE)


class NoGradientAtAll(Mismatch):
    """Every gradient is missing, or the subject refuses to be differentiated, as a forward-only kernel does."""


def cause_of(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, BackwardError) and error.__cause__ else error


def declined(error: BaseException) -> str | None:
    """The reason, if the exception says that the call is not offered."""
    error = cause_of(error)
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, NotImplementedError) or _DECLINED.search(str(error)) or _passed_on_a_keyword(error):
        return summary(error, 120)
    return None


def doubt_about(error: BaseException, inputs: Mapping[str, torch.Tensor]) -> str | None:
    """Why the subject may raise this on these inputs although the reference does not."""
    if out_of_memory(error):
        return "the subject ran out of memory"
    from_a_solver = isinstance(cause_of(error), torch.linalg.LinAlgError)
    if from_a_solver and not all(values.isfinite().all() for values in inputs.values()):
        return "PyTorch's manual lets linear algebra raise on non-finite input"
    return None


def _raiser(error: BaseException) -> tuple[FrameType, int] | None:
    """The frame and line that raised, unless they are PyTorch's or ours."""
    frames = list(traceback.walk_tb(error.__traceback__))
    package = str(frames[-1][0].f_globals.get("__name__")).partition(".")[0] if frames else None
    return None if package in (None, "torch", "opparity") else frames[-1]


def _passed_on_a_keyword(error: BaseException) -> bool:
    """Whether a wrapper handed its `**kwargs` to a function that lacks one. A keyword that it misspells is a fault."""
    keyword = _STRANGE_KEYWORD.search(str(error)) if isinstance(error, TypeError) else None
    if keyword is None or (raiser := _raiser(error)) is None:
        return False
    arguments = inspect.getargvalues(raiser[0])
    received = arguments.locals.get(arguments.keywords or "")
    return isinstance(received, dict) and keyword[1] in received


def is_refusal(case: Case, error: BaseException) -> bool:
    """Whether the reference refused an invalid call, and did not merely lack a kernel for it."""
    apart = any(tensor.on_host for tensor in case.tensors.values())
    return declined(error) is None and (not apart or "device" in str(error))


def may_break_device(subject: Subject, case: Case, device: str) -> bool:
    """A GPU rejects bad values by an assert that ends its context. What shapes alone rule out is safe."""
    if torch.device(device).type not in _ASSERTING or any(tensor.on_host for tensor in case.tensors.values()):
        return False
    try:
        LiveReference(subject, case, CallConvention(device="meta"))
    except Exception as error:
        return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    return True


def raised(case: Case, error: BaseException, checks: frozenset[Check]) -> Mismatch:
    """The subject raised on a call that the reference accepts."""
    cause = cause_of(error)
    backward = isinstance(error, BackwardError)
    check = Check.GRADIENT if backward else Check.LAYOUT if case.strided and Check.LAYOUT in checks else Check.FORWARD
    message = f"{'the backward pass ' if backward else ''}raises {summary(cause)}, but the reference does not"
    if isinstance(cause, AssertionError | ValueError) and (raiser := _raiser(cause)):
        # Launchers guard their limits in this way, and only their author knows whether the limit is meant.
        place = f"{Path(raiser[0].f_code.co_filename).name}:{raiser[1]}"
        message += f"; if {place} is meant to decline the call, raise NotImplementedError there"
    refuses = _NO_BACKWARD.search(str(cause)) if backward else case.backward is not None and "grad" in str(cause)
    kind = NoGradientAtAll if refuses else Mismatch
    return kind(check, f"raises {type(cause).__name__}", message, raises=type(cause).__name__, error=summary(cause))


def died(case: Case, status: Status, message: str) -> Mismatch:
    """A process crashed or hung. Which pass it was in is not known."""
    check = Check.GRADIENT if case.backward else Check.LAYOUT if case.strided else Check.FORWARD
    return Mismatch(check, str(status), message)


def accepted(case: Case, rejection: BaseException) -> Mismatch:
    """The subject returned from a call that the reference rejects."""
    proof = (
        "try:",
        "    run({inputs})",
        "except Exception as error:",
        '    print("rejected, as it should be:", error)',
        "else:",
        '    raise AssertionError("the invalid call was accepted")',
    )
    message = f"accepts a call in which {case.invalid}; the reference raises {summary(rejection)}"
    return Mismatch(Check.ERRORS, "accepted", message, proof, makes_own_calls=True)
