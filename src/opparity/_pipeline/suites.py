"""A suite is one subject with the cases for it. Every front is a list of suites for the pipeline."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from opparity._cases.case import Case
from opparity._catalog.tracing import Composite
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.measurements import Layer
from opparity._core.vocabulary import Check
from opparity._explain.causes import Cause
from opparity._explain.shrink_cache import Evaluate
from opparity._pipeline import given_plan, plan
from opparity._pipeline.context import Request
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.failures import FailureSample
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._pipeline.triage import Triage
from opparity._store.records import FindingRecord


@dataclass
class Suite:
    """The stages that a source of cases may change. Each runs in a task of its own, perhaps in another thread."""

    source: Source
    named: bool = False
    """Whether the user asked for the subject by its name, so that it must be judged."""
    notes: list[str] = field(default_factory=list, kw_only=True)
    """What it has to say before the run's other notes."""
    layers: tuple[Layer, ...] = field(default=(), kw_only=True)
    shrinks: ClassVar[bool] = True
    """Whether it can judge variations of its cases."""
    merges: ClassVar[bool] = True
    """Whether a cause may be put down to another operator, or shared with one."""

    def plan(self, executor: Executor, until: float | None) -> Plan:
        return Plan(frozenset())

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        """The outcomes to count for one batch of the plan."""
        return known.sift(self.evaluate(executor, request), request)

    def evaluate(self, executor: Executor, request: Request) -> list[Outcome]:
        """One outcome for each case, whether the search asks or the triage."""
        return executor.evaluate(request) if request.items else []

    def claims(self, triage: Triage, sample: FailureSample) -> list[FindingRecord]:
        return [claim for claim, _ in triage.claims(sample.failures(), sample.set_aside)] if sample else []

    def presented(self, source: Source, cause: Cause, evaluate: Evaluate) -> tuple[Source, Cause]:
        """The subject and the cause as the finding shows them."""
        return source, cause


def by_name(suites: Sequence[Suite]) -> dict[str, Suite]:
    """Each under a name of its own, since files in different folders may have one name."""
    seen: Counter[str] = Counter()
    named = {}
    for suite in suites:
        seen[name := suite.source.name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = suite
    return named


class _OutOfTime(Exception):
    pass


class Live(Suite):
    """An operator's generated cases, or the user's call and its variants, against a reference that runs."""

    _may_lack_gradient = False

    def plan(self, executor: Executor, until: float | None) -> Plan:
        source, op = self.source, self.source.entry
        if isinstance(op, Composite) and not source.is_catalog_op:
            raise UsageError(
                f"{op.name} generates programs, so no one function can implement it or be its reference. "
                "Check it on a target, or check your fused function on inputs of your own."
            )

        def evaluate(cases: Sequence[Case], checks: frozenset[Check]) -> list[Outcome]:
            outcomes = executor.evaluate(Request(source, checks, tuple(cases), scope=source.name, until=until))
            if until is not None and time.monotonic() > until:
                raise _OutOfTime
            return outcomes

        try:
            if op is None:
                made = given_plan.for_inputs(source, executor, evaluate)
                self._may_lack_gradient = made.may_lack_gradient
                return made
            try:
                dtypes = executor.call(plan.try_dtypes, source)
            except WorkerLost:
                # Trying them killed the reference. The search will pin that on a case.
                dtypes = tuple(op.dtypes)
            return plan.for_op(source, op, executor, evaluate, dtypes)
        except _OutOfTime:
            return Plan(frozenset(), notes=(f"the time limit came during the first calls of {source.name}",))

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        first = request.items[0] if request.items else None
        if not (isinstance(first, Case) and first.given and first.backward is None):
            return super().search(executor, request, known)
        # The user's call gets a graph to itself: the one that planning built, if that was on this executor.
        alone, rest = (replace(request, items=items, scope=self.source.name) for items in ((first,), request.items[1:]))
        outcomes = super().search(executor, alone, known)
        if first.large and (request.until is None or time.monotonic() < request.until):
            # Planning does not try a large call first.
            given_plan.require_valid(first, outcomes[0])
        outcomes += super().search(executor, rest, known)
        return _without_missing_gradients(outcomes, request) if self._may_lack_gradient else outcomes


class Graded(Live):
    """One of many solutions. If it cannot be loaded or called, the others are still checked."""

    def plan(self, executor: Executor, until: float | None) -> Plan:
        try:
            return super().plan(executor, until)
        except UsageError as error:
            lines = str(error).strip().splitlines()
            return Plan(frozenset(), notes=(f"{self.source.name} could not be run: {lines[-1]}",))


def _without_missing_gradients(outcomes: list[Outcome], request: Request) -> list[Outcome]:
    backward = [isinstance(item, Case) and item.backward is not None for item in request.items]
    forward = [outcome for outcome, wanted in zip(outcomes, backward, strict=True) if not wanted]
    if not plan.forward_only(list(itertools.compress(outcomes, backward))):
        return outcomes
    return [replace(forward[0], notes=(*forward[0].notes, plan.FORWARD_ONLY)), *forward[1:]]
