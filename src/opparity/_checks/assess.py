"""Puts a trial through the checks and sums up."""

import hashlib
from collections.abc import Callable

from opparity._cases.case import Case
from opparity._cases.values import extreme, values_of
from opparity._checks import forward, gradient, huge, mutation, repeat, rng
from opparity._checks.outcome import Failure, Mismatch, Outcome
from opparity._checks.reference import Reference
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check, Severity, Status

# In order of blame: a wrong output explains a wrong gradient, so the first mismatch is the one reported.
_CHECKS: list[tuple[set[Check], Callable[[Trial], Mismatch | None]]] = [
    ({Check.FORWARD, Check.LAYOUT}, forward.outputs),
    ({Check.MUTATION}, mutation.mutations),
    ({Check.GRADIENT}, gradient.gradients),
    ({Check.RNG}, rng.draws),
    ({Check.REPEAT}, repeat.repeats),
]


def assess(trial: Trial, asked: Case, checks: frozenset[Check], company: tuple[Case, ...] = ()) -> Outcome:
    for names, run in [(set(Check), huge.outputs)] if asked.huge else _CHECKS:
        if names & checks and (mismatch := run(trial)):
            # A value that came from uninitialised memory would otherwise be reported with a repro that may pass.
            if Check.REPEAT in checks and mismatch.shape is not None and not asked.huge:
                mismatch = repeat.uninitialised(trial) or mismatch
            return failed(mismatch, asked, trial.reference, company)
    if trial.reference.convention.note:
        trial.notes.append(trial.reference.convention.note)
    # The statistical check stands in for the comparison of values that random draws make impossible.
    stands_in = Check.RNG in trial.judged and not trial.plain_eager
    doubts = [] if stands_in else list(trial.doubts.values())
    status = Status.INCONCLUSIVE if doubts else Status.PASS if trial.judged else None
    return Outcome(
        status,
        digest(trial.case),
        frozenset(trial.judged | trial.doubts.keys() if stands_in else trial.judged - trial.doubts.keys()),
        reason=doubts[0] if doubts else "" if status else "none of the checks applies to it",
        doubted=frozenset(() if stands_in else trial.doubts),
        notes=tuple(dict.fromkeys(trial.notes)),
        resolution=trial.resolution,
    )


def failed(
    mismatch: Mismatch,
    asked: Case,
    reference: Reference | None = None,
    company: tuple[Case, ...] = (),
    status: Status = Status.FAIL,
) -> Outcome:
    ran = reference.case if reference else asked
    failure = Failure(
        mismatch,
        _severity(mismatch, ran),
        asked,
        ran,
        reference.cotangents.specs if reference else {},
        company,
        bool(reference and reference.random),
    )
    return Outcome(status, digest(ran), frozenset({mismatch.check}), failure=failure)


def digest(case: Case) -> int:
    return int.from_bytes(hashlib.blake2b(case.signature.encode(), digest_size=8).digest())


def _severity(mismatch: Mismatch, case: Case) -> Severity:
    if mismatch.small:
        return Severity.IMPRECISE
    unusual = case.invalid is not None or any(extreme(values_of(tensor)) for tensor in case.arguments.values())
    return Severity.EDGE if unusual else Severity.WRONG
