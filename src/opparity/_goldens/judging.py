"""Judges a subject against stored cases."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._checks.assess import assess, digest
from opparity._checks.outcome import Outcome
from opparity._checks.reference import Reference
from opparity._checks.runner import Pending, Runner, Watch, out_of_scope
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._goldens.examples import Example
from opparity._goldens.load import StoredReference, StoredTrial
from opparity._pipeline.context import RunContext
from opparity._targets.base import Target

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
    return Replayer(context.target, context.settings, pairs).evaluate(
        subject, [case for case, _ in pairs], checks, watch
    )


class Replayer(Runner):
    """A runner whose references come from storage."""

    def __init__(self, target: Target, settings: Settings, examples: Sequence[tuple[Case, Example]]) -> None:
        super().__init__(target, settings)
        self._examples = {id(case): example for case, example in examples}

    def is_plain_eager(self, subject: Subject) -> bool:
        """Never, since the eager that is the reference is the recorded one."""
        return False

    def _start(self, subject: Subject, case: Case, position: int, checks: frozenset[Check]) -> Outcome | Pending:
        example = self._examples[id(case)]
        if reason := out_of_scope(subject, case):
            return Outcome(Status.UNSUPPORTED, digest(case), reason=reason)
        if (error := example.stored.error) is not None:
            kind = next((kind for kind in _ERRORS if kind.__name__ == error.type), RuntimeError)
            return self._rejected(subject, case, position, kind(error.message))
        if subject.op is None and subject.user_reference != example.stored.user_reference:
            reference = functools.partial(subject.function) if example.stored.user_reference else subject.function
            subject = replace(subject, reference=reference)
        return Pending(position, case, subject, cast(Reference, StoredReference(example, case)))

    def _assess(
        self, graph: Any, members: Sequence[Pending], index: int, run: Run, checks: frozenset[Check]
    ) -> Outcome:
        member = members[index]
        # A quantised result is stored as the numbers that it stands for.
        run.seen |= {
            slot: as_tensor(v) for slot, v in run.seen.items() if isinstance(v, torch.Tensor) and v.is_quantized
        }
        setting = (self._target, self._settings, self._grants)
        trial = StoredTrial(member.subject, member.reference, run, cast(Any, None), *setting, plain_eager=False)
        company = tuple(other.reference.case for other in members if other is not member)
        return assess(trial, member.asked, checks & CHECKS, company)
