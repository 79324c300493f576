"""Judges a subject against stored cases, with the runner and the checks of a live run."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from opparity._aten.precision import AllowedPrecision
from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._checks.outcome import Outcome
from opparity._checks.pending import References
from opparity._checks.reference import Rejected, run_reference
from opparity._checks.runner import Runner, Watch
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._checks.trial import Trial, evidence_from
from opparity._core.vocabulary import Check
from opparity._goldens.examples import Example
from opparity._goldens.load import StoredReference
from opparity._goldens.stored_evidence import StoredEvidence
from opparity._judge.evidence import Evidence
from opparity._pipeline.context import RunContext

CHECKS = frozenset({Check.FORWARD, Check.LAYOUT, Check.GRADIENT, Check.MUTATION, Check.ERRORS})
"""The others call the reference again and again."""
_ERRORS = (IndexError, KeyError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError)


def evaluate(
    context: RunContext,
    subject: Subject,
    pairs: Sequence[tuple[Case, Example]],
    checks: frozenset[Check],
    watch: Watch | None,
) -> list[Outcome]:
    """Each case is its example's, perhaps in other layouts or without its backward pass."""
    if subject.op is None and not subject.user_reference and any(each.stored.user_reference for _, each in pairs):
        # The file had a reference of its own then, whose views and copies the subject need not match.
        subject = replace(subject, reference=functools.partial(subject.function))
    runner = Runner(context.target, context.settings, _StoredReferences(pairs))
    return runner.evaluate(subject, [case for case, _ in pairs], checks & CHECKS, watch)


class _StoredReferences(References):
    live = False

    def __init__(self, pairs: Sequence[tuple[Case, Example]]) -> None:
        self._examples = {id(case): example for case, example in pairs}

    def run(self, subject: Subject, case: Case, device: str) -> StoredReference:
        example = self._examples[id(case)]
        if (error := example.stored.error) is not None:
            kind = next((kind for kind in _ERRORS if kind.__name__ == error.type), RuntimeError)
            raise Rejected from kind(error.message)
        return StoredReference(subject, example, case)

    def as_compared(self, run: Run) -> Run:
        """A quantised result is stored as the numbers that it stands for."""
        run.seen |= {
            slot: as_tensor(value) for slot, value in run.seen.items() if getattr(value, "is_quantized", False)
        }
        return run

    def evidence(self, trial: Trial) -> Evidence:
        @functools.cache
        def widened() -> Evidence | None:
            try:
                reference = run_reference(trial.subject, trial.case, trial.settings.device)
            except Rejected:
                return None
            reference.cotangents = trial.reference.cotangents
            return evidence_from(trial.subject, reference, trial.grants, trial.got, on_trial=False)

        granted = trial.grants != AllowedPrecision()
        return StoredEvidence(self._examples[id(trial.case)], trial.reference.values, widened if granted else None)
