"""Exceptions: the `errors` check, and what it means when the subject raises on a valid call."""

import contextlib
import dis
import inspect
import linecache
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import torch

from opparity._cases.case import Case
from opparity._cases.transforms import check_of
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, LiveReference
from opparity._checks.runs import BackwardError
from opparity._checks.subject import Subject
from opparity._core.errors import out_of_memory, summary
from opparity._core.vocabulary import Check, Status
from opparity._targets.base import Died, Unsupported

_FALLS_BACK = "will fall back to run on the CPU"
# Backends word these as they like, and rarely as NotImplementedError.
_DECLINED = re.compile(
    r"not implemented for|not currently (implemented|supported)|doesn't support float64|is not supported on|"
    r"Tensor is not supported|not supported for [A-Z]\w+|backward can only be called in training mode|"
    r"to be on cpu, but it's on|check_fast_path_restrictions|"
    r"derivative for .* is not implemented|does not currently support double backward|@once_differentiable|"
    r"compiled with non-empty donated buffers|"
    r"not implemented on MPS|MPS.* (does not|doesn't|only) supports?\b|does not support.* MPS|Undefined type \w+|"
    rf"{_FALLS_BACK}|"
    r"^apply\(\) takes no keyword arguments"
)
_ASSERTIONS = ("_check", "_check_with", "_check_value", "_assert")
_ASSERTING = ("cuda", "xpu")
_STRANGE_KEYWORD = re.compile(r"got an unexpected keyword argument '(\w+)'")
_NO_BACKWARD = re.compile(r"no autograd formula|grad.* not (supported|implemented)|not support.* grad", re.IGNORECASE)


class NoGradientAtAll(Mismatch):
    """Every gradient is missing, or the subject refuses to be differentiated, as a forward-only kernel does."""


def cause_of(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, BackwardError) and error.__cause__ else error


def declined(error: BaseException, refusals: Sequence[str] = ()) -> str | None:
    """The reason, if the exception says that the call is not offered. `refusals` are further patterns for that."""
    error = cause_of(error)
    if isinstance(error, Unsupported):
        return str(error)
    said = any(re.search(pattern, str(error)) for pattern in (_DECLINED.pattern, *refusals))
    if isinstance(error, NotImplementedError) or said or _passed_on_a_keyword(error):
        return summary(error, 120)
    return None


@contextlib.contextmanager
def fallbacks_raised(device: str) -> Iterator[None]:
    """Hides warnings, except that a device leaves an operator to the CPU. It would say that only once."""
    before = torch.is_warn_always_enabled()
    with warnings.catch_warnings(action="ignore"):
        if device != "cpu":
            warnings.filterwarnings("error", f"(?s).*{_FALLS_BACK}")
            torch.set_warn_always(True)
        try:
            yield
        finally:
            torch.set_warn_always(before)


def refused(case: Case, error: BaseException) -> str | None:
    """The reason, if the subject turns down a transform, or by an assertion of its own a call that was varied."""
    if out_of_memory(error) or isinstance(cause_of(error), Died):
        return None
    if case.transform and not (case.transform.kind == "autocast" and isinstance(error, BackwardError)):
        return f"it does not run under {check_of(case.transform)} ({summary(cause_of(error), 70)})"
    cause = _innermost(cause_of(error))
    if isinstance(cause, Unsupported | NotImplementedError):
        return None
    frames = list(traceback.walk_tb(cause.__traceback__))
    # `torch._check` and a C++ `TORCH_CHECK` are assertions too, but only the first can be told from a kernel's error.
    while frames and frames[-1][0].f_code.co_name in _ASSERTIONS:
        frames.pop()
    if not (case.varied and frames) or _package(frames[-1][0]) in ("torch", "opparity"):
        return None
    frame, line = frames[-1]
    called = len(frames) < len(list(traceback.walk_tb(cause.__traceback__)))
    if not (called or isinstance(cause, AssertionError) or _is_raise_statement(cause)):
        return None
    place = _kernel_line(cause) or f"{Path(frame.f_code.co_filename).name}:{line}"
    return f"the subject refuses the call at {place}"


def _is_raise_statement(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _innermost(error: BaseException) -> BaseException:
    """Triton's interpreter wraps what a kernel raises."""
    return _innermost(error.__cause__) if error.__cause__ and _is_tritons(error) else error


def _is_tritons(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] == "triton"


def _kernel_line(error: BaseException) -> str | None:
    """The innermost line outside PyTorch, Triton and NumPy, with its text."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _package(frame) not in ("torch", "opparity", "triton", "numpy"):
            file = frame.f_code.co_filename
            return f"{Path(file).name}:{line} ({linecache.getline(file, line).strip()[:100]})"
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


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
    return frames[-1] if frames and _package(frames[-1][0]) not in ("torch", "opparity") else None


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
    if _is_tritons(cause) and (line := _kernel_line(_innermost(cause))):
        message += f"; it comes from {line}"
    elif isinstance(cause, AssertionError | ValueError) and (raiser := _raiser(cause)):
        # Launchers guard their limits in this way, and only their author knows whether the limit is meant.
        place = f"{Path(raiser[0].f_code.co_filename).name}:{raiser[1]}"
        message += f"; if {place} is meant to decline the call, raise NotImplementedError there"
    refuses = _NO_BACKWARD.search(str(cause)) if backward else case.backward is not None and "grad" in str(cause)
    kind = NoGradientAtAll if refuses else Mismatch
    return kind(check, f"raises {type(cause).__name__}", message, raises=type(cause).__name__, error=summary(cause))


def died(case: Case, status: Status, message: str, said: str = "") -> Mismatch:
    """A process crashed or hung. Which pass it was in is not known."""
    check = Check.GRADIENT if case.backward else Check.LAYOUT if case.strided else Check.FORWARD
    return Mismatch(Check(check_of(case.transform)) if case.transform else check, str(status), message, error=said)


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
