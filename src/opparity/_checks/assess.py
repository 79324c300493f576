"""Puts a trial through the checks and sums up."""

from collections.abc import Callable

import torch

from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._cases.transforms import check_of
from opparity._checks import forward, forward_mode, gradient, huge, mutation, registration, repeat, reruns, rng
from opparity._checks.outcome import Failure, Mismatch, Outcome
from opparity._checks.reference import LiveReference
from opparity._checks.severity import Retry, of_its_transform, severity_of
from opparity._checks.trial import Reference, Trial
from opparity._core.vocabulary import Check, Severity, Status
from opparity._targets.eager import is_plain_eager

# In order of blame: a wrong output explains a wrong gradient, so the first mismatch is the one reported.
_CHECKS: list[tuple[set[Check], Callable[[Trial], Mismatch | None]]] = [
    ({Check.FORWARD, Check.LAYOUT}, forward.outputs),
    ({Check.MUTATION}, mutation.mutations),
    ({Check.GRADIENT}, gradient.gradients),
    ({Check.RNG}, rng.draws),
    ({Check.REPEAT}, repeat.repeats),
    ({Check.REGISTRATION}, registration.registrations),
]


def first_mismatch(trial: Trial, checks: frozenset[Check]) -> Mismatch | None:
    if trial.case.huge:
        return huge.outputs(trial)
    if trial.got.damage:
        return mutation.beyond_a_guard(trial.got.damage)
    if trial.case.transform:
        return _under_a_transform(trial, Check(check_of(trial.case.transform)))
    # Further calls would be no part of the history that a repro has.
    wanted = checks - {Check.RNG, Check.REPEAT} if trial.case.history else checks
    mismatch = next(filter(None, (run(trial) for names, run in _CHECKS if names & wanted)), None)
    if mismatch and Check.REPEAT in checks and mismatch.shape is not None:
        # A value that came from uninitialised memory would otherwise be reported with a repro that may pass.
        return repeat.uninitialised(trial) or mismatch
    return mismatch


def _under_a_transform(trial: Trial, check: Check) -> Mismatch | None:
    mismatch = forward.outputs(trial) or gradient.gradients(trial) or forward_mode.tangents(trial)
    if mismatch and check is Check.VMAP and _is_pytorchs_own(trial):
        mismatch, trial.doubts = None, {check: "the reference under vmap differs from its loop in the same way"}
    doubt = next(iter(trial.doubts.values()), None)
    trial.doubts, trial.judged = {check: doubt} if doubt else {}, {check} if trial.judged else set()
    return mismatch


def _is_pytorchs_own(trial: Trial) -> bool:
    """Whether a batching rule of PyTorch's is at fault, and not the kernel, compiler or device that is on trial."""
    if is_plain_eager(trial.target) and trial.subject.own_reference:
        return False
    try:
        batched = trial.live.under_vmap()
    except Exception:
        return False
    return not reruns.changed(reruns.values_of(batched), reruns.values_of(trial.got))


def assess(
    trial: Trial, asked: Case, checks: frozenset[Check], company: tuple[Case, ...], retry: Retry | None
) -> Outcome:
    if mismatch := first_mismatch(trial, checks):
        if trial.case.history and trial.subject.op is None and _depends_on_history(trial):
            return Outcome(Status.UNSUPPORTED, trial.case.digest, reason="the reference too depends on earlier calls")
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
        trial.case.digest,
        frozenset((trial.judged | trial.doubts.keys()) - doubts.keys()),
        reason=next(iter(doubts.values()), "" if status else "none of the checks applies to it"),
        doubted=frozenset(doubts),
        notes=tuple(dict.fromkeys(trial.notes)),
        resolution=trial.resolution,
        difference=difference,
        empty=status is Status.PASS and _is_empty(trial),
    )


def _depends_on_history(trial: Trial) -> bool:
    try:
        later = trial.live.after_its_history()
    except Exception:
        return True
    return bool(reruns.changed(reruns.values_of(trial.eager), reruns.values_of(later)))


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
    mismatch = of_its_transform(mismatch, ran)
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
    return Outcome(status, ran.digest, frozenset({mismatch.check}), failure=failure)


def _is_empty(trial: Trial) -> bool:
    """Whether the case says nothing of real work. A kernel's path for empty tensors does not, whatever it returns."""
    empties = [not tensor.numel for tensor in trial.case.arguments.values()]
    if empties and (any(empties) if trial.subject.op else all(empties)):
        return True
    if trial.elements:
        return False
    values = trial.eager.of_kind("output").values()
    plain = any(isinstance(value, int | str | bytes | torch.dtype) for value in values)
    # Without the forward check, the outputs' memory has still been looked at.
    numbers = any((tensor := as_tensor(value)) is not None and tensor.numel() for value in values)
    return not (plain or numbers)
