"""Runs stored cases on a target. This is the part of `replay` that a worker does."""

import random
from dataclasses import dataclass, replace

from opparity._cases.case import Case
from opparity._cases.choosers import Chooser
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Watch
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._goldens import judging, memory
from opparity._goldens.examples import Example
from opparity._goldens.judging import CHECKS
from opparity._pipeline import plan
from opparity._pipeline.context import Job, RunContext, filed
from opparity._pipeline.sources import Source
from opparity._targets.base import Target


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

    def perform(self, context: RunContext, watch: Watch | None) -> list[Outcome]:
        cases, subject = context.cases(self), context.subject(self.source)
        # The user's own function may need any amount.
        memory.limit(sum(example.size for _, example in self.examples) if subject.op else None)
        examples = {id(case): example for case, example in self.examples}
        outcomes = judging.evaluate(
            context, subject, [(case, examples[id(case)]) for case in cases], self.checks, watch
        )
        return [filed(outcome, case) for outcome, case in zip(outcomes, cases, strict=True)]
