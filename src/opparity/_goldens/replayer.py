"""Runs stored cases on a target. This is the part of `replay` that a worker does."""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from opparity._cases.case import Case
from opparity._cases.choosers import Chooser
from opparity._checks.assess import assess, digest
from opparity._checks.outcome import Outcome
from opparity._checks.reference import Reference
from opparity._checks.runner import Pending, Runner, Watch, out_of_scope
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._engine import plan
from opparity._engine.bench import Bench, Job, filed
from opparity._engine.sources import Source
from opparity._goldens import memory
from opparity._goldens.examples import Example
from opparity._goldens.thawing import StoredReference, StoredTrial
from opparity._judge.observation import as_tensor
from opparity._targets.base import Target

CHECKS = frozenset({Check.FORWARD, Check.LAYOUT, Check.GRADIENT, Check.MUTATION, Check.ERRORS})
"""The others call the reference again and again."""
_ERRORS = (IndexError, KeyError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError)


def checks_for(settings: Settings, target: Target) -> frozenset[Check]:
    return plan.checks_for(settings, target) & CHECKS


def fitted(case: Case, checks: frozenset[Check], target: Target, source: Source) -> Case | str:
    """The case as `check` would put it to this target, or why it would not."""
    if case.invalid is not None:
        return case if Check.ERRORS in checks else "an invalid call needs the errors check"
    if case.backward is not None and case.backward.mode not in plan.modes_for(checks, target):
        # These two also change what the forward pass leaves behind.
        if case.producer == "clone" or case.backward.mode in ("checkpoint", "reentrant"):
            return "its kind of backward pass is not run here"
        case = replace(case.map(lambda _, tensor: replace(tensor, requires_grad=False)), backward=None)
    if case.strided and Check.LAYOUT not in checks and not (case.backward and checks == {Check.GRADIENT}):
        return "a strided call needs the layout check"
    if not (case.strided or case.backward or checks - {Check.LAYOUT, Check.GRADIENT, Check.ERRORS}):
        return "none of the checks applies to it"
    if case.form != "function" and Check.MUTATION not in target.checks:
        return "the method, in-place and out= forms are not run here"
    if case.form in ("method", "inplace") and not source.is_catalog_op:
        return "a tensor method would not call the implementation"
    if case.out_layout != "contiguous" and target.fuses:
        return "tracers decline a strided out="
    return target.place(Chooser({}, random.Random(case.seed)), case)


@dataclass(frozen=True)
class Replay(Job):
    examples: tuple[tuple[Case, Example], ...] = ()
    """Each item with what was stored for it. They stay the same objects on the way to a worker."""

    def perform(self, bench: Bench, watch: Watch | None) -> list[Outcome]:
        cases, subject = bench.cases(self), bench.subject(self.source)
        # The user's own function may need any amount.
        memory.limit(sum(example.size for _, example in self.examples) if subject.op else None)
        outcomes = Replayer(bench.target, bench.settings, self.examples).evaluate(subject, cases, self.checks, watch)
        return [filed(outcome, case) for outcome, case in zip(outcomes, cases, strict=True)]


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
