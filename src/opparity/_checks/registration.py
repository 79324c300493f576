"""The `registration` check: each custom operator that the subject calls passes `torch.library.opcheck`."""

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opparity._checks import reruns
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, stage
from opparity._checks.trial import Trial
from opparity._core.errors import summary
from opparity._core.vocabulary import Check

_QUICK = {"test_schema": "schema", "test_faketensor": "fake kernel"}
_SLOW = {"test_autograd_registration": "autograd registration", "test_aot_dispatch_dynamic": "traced form"}
"""The tests, by what each finds fault with. The slow ones run only on a few ordinary cases."""
_MOST_CALLS = 8
_ABSENT = re.compile(r"no fake impl|no autograd formula|no Meta kernel|Could not run .* 'Meta'|^aten\.|not yet impl")


class CustomCalls(TorchFunctionMode):
    """Keeps each call of an operator that is not PyTorch's own, with copies of its arguments. Repros hold this."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = ("aten", "prims", "profiler", "quantized", "mkldnn", "mkl", "onednn", "c10d", "_c10d_functional")
        if type(function).__name__ in ("OpOverload", "OpOverloadPacket") and str(function).split(".")[0] not in own:
            self.calls.append((function, self.copied(args), self.copied(kwargs or {})))
        return function(*args, **(kwargs or {}))

    def copied(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.copied(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return type(value)(map(self.copied, value))
        if not isinstance(value, torch.Tensor):
            return value
        flat = value.detach().as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0).clone()
        copy = flat.as_strided(value.shape, value.stride(), value.storage_offset())
        return copy.requires_grad_(value.requires_grad and torch.is_grad_enabled())


def registrations(trial: Trial) -> Mismatch | None:
    case, subject = trial.case, trial.subject
    if case.history or case.large:
        return None
    run = stage(subject, subject.function, case, trial.reference.material, CallConvention(device=trial.got.device))
    ordinary = case.measure or (case.backward is not None and not (case.varied or subject.op))
    tests = _QUICK | _SLOW if (ordinary or trial.settings.checks) and not trial.random else _QUICK
    try:
        with subject.ambient():
            with subject.compilation.bypassed(False), CustomCalls() as seen:
                run.call.forward(*run.arguments)
            found = (_fault(trial, number, call, tests) for number, call in enumerate(seen.calls[:_MOST_CALLS]))
            return next(filter(None, found), None)
    finally:
        subject.restore()


def _fault(trial: Trial, number: int, call: tuple[Any, Any, Any], tests: dict[str, str]) -> Mismatch | None:
    results: dict[str, Any] = torch.library.opcheck(*call, test_utils=tuple(tests), raise_exception=False)
    for test, error in results.items():
        if not isinstance(error, Exception):
            trial.judged |= {Check.REGISTRATION} if test == "test_faketensor" else set()
        elif isinstance(error, NotImplementedError) or _ABSENT.search(str(error)):
            trial.notes.append(f"the {tests[test]} of {call[0]} was not checked ({summary(error, 80)})")
        else:
            proof = (
                *reruns.function_source(CustomCalls),
                "with CustomCalls() as seen:",
                "    fn({inputs})",
                f"outcome = torch.library.opcheck(*seen.calls[{number}], test_utils={test!r}, raise_exception=False)",
                f'assert outcome[{test!r}] == "SUCCESS", " ".join(str(outcome[{test!r}]).split())',
            )
            message = f"the {tests[test]} of {call[0]} is not what its kernel does: {_complaint(error)}"
            setup = ("from torch.overrides import TorchFunctionMode",)
            return Mismatch(Check.REGISTRATION, tests[test], message, proof, setup, makes_own_calls=True)
    return None


def _complaint(error: Exception) -> str:
    words = " ".join(str(error).split())
    return re.sub(r"^When comparing the output of .*? Tensors, found (mismatch\w* )?", "", words)[:240]
