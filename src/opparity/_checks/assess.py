"""Puts a trial through the checks and sums up."""

import hashlib
from collections.abc import Callable

import torch

from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._checks import forward, gradient, huge, mutation, repeat, rng
from opparity._checks.outcome import Failure, Mismatch, Outcome
from opparity._checks.reference import LiveReference
from opparity._checks.severity import Retry, severity_of
from opparity._checks.trial import Reference, Trial
from opparity._core.vocabulary import Check, Severity, Status

# In order of blame: a wrong output explains a wrong gradient, so the first mismatch is the one reported.
_CHECKS: list[tuple[set[Check], Callable[[Trial], Mismatch | None]]] = [
    ({Check.FORWARD, Check.LAYOUT}, forward.outputs),
    ({Check.MUTATION}, mutation.mutations),
    ({Check.GRADIENT}, gradient.gradients),
    ({Check.RNG}, rng.draws),
    ({Check.REPEAT}, repeat.repeats),
]


def first_mismatch(trial: Trial, checks: frozenset[Check]) -> Mismatch | None:
    if trial.case.huge:
        return huge.outputs(trial)
    mismatch = next(filter(None, (run(trial) for names, run in _CHECKS if names & checks)), None)
    if mismatch and Check.REPEAT in checks and mismatch.shape is not None:
        # A value that came from uninitialised memory would otherwise be reported with a repro that may pass.
        return repeat.uninitialised(trial) or mismatch
    return mismatch


def assess(
    trial: Trial, asked: Case, checks: frozenset[Check], company: tuple[Case, ...], retry: Retry | None
) -> Outcome:
    if mismatch := first_mismatch(trial, checks):
        return failed(mismatch, asked, trial.reference, company, retry=retry)
    difference = None
    if trial.difference:
        outcome = failed(trial.difference, asked, trial.reference, company, severity=Severity.OPEN)
        if trial.settings.fail_on is Severity.OPEN:
            return outcome
        difference = outcome.failure
    if trial.reference.convention.note:
        trial.notes.append(trial.reference.convention.note)
    # The statistical check stands in for the comparison of values that random draws make impossible.
    stands_in = Check.RNG in trial.judged and not trial.plain_eager
    doubts = {} if stands_in else trial.doubts
    status = Status.INCONCLUSIVE if doubts else Status.PASS if trial.judged else None
    return Outcome(
        status,
        digest(trial.case),
        frozenset((trial.judged | trial.doubts.keys()) - doubts.keys()),
        reason=next(iter(doubts.values()), "" if status else "none of the checks applies to it"),
        doubted=frozenset(doubts),
        notes=tuple(dict.fromkeys(trial.notes)),
        resolution=trial.resolution,
        difference=difference,
        empty=status is Status.PASS and _is_empty(trial),
    )


def failed(
    mismatch: Mismatch,
    asked: Case,
    reference: Reference | None = None,
    company: tuple[Case, ...] = (),
    status: Status = Status.FAIL,
    retry: Retry | None = None,
    severity: Severity | None = None,
) -> Outcome:
    ran = reference.case if reference else asked
    experiment = reference.experiment if isinstance(reference, LiveReference) else None
    failure = Failure(
        mismatch,
        severity or severity_of(mismatch, ran, retry, experiment),
        asked,
        ran,
        reference.cotangents.specs if reference else {},
        company,
        bool(reference and reference.random),
    )
    return Outcome(status, digest(ran), frozenset({mismatch.check}), failure=failure)


def digest(case: Case) -> int:
    return int.from_bytes(hashlib.blake2b(case.signature.encode(), digest_size=8).digest())


def _is_empty(trial: Trial) -> bool:
    """Whether the case says nothing of real work. A kernel's path for empty tensors does not, whatever it returns."""
    empties = [not tensor.numel for tensor in trial.case.arguments.values()]
    if empties and (any(empties) if trial.subject.op else all(empties)):
        return True
    values = trial.eager.of_kind("output").values()
    plain = any(isinstance(value, int | str | bytes | torch.dtype) for value in values)
    # Without the forward check, the outputs' memory has still been looked at.
    numbers = any((tensor := as_tensor(value)) is not None and tensor.numel() for value in values)
    return not (trial.elements or plain or numbers)
