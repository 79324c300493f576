"""The work on one subject: plan, search, explain."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opparity._cases.case import Case
from opparity._cases.generate import Generator, Key
from opparity._catalog.tracing import Composite
from opparity._checks.outcome import Failure, Outcome
from opparity._core import events
from opparity._core.errors import UsageError
from opparity._core.result import Finding
from opparity._core.vocabulary import Check, Status
from opparity._engine import plan
from opparity._engine.bench import Bench, Request
from opparity._engine.findings import ReproFolder, finding_for
from opparity._engine.lanes import Lane
from opparity._engine.ledger import Ledger
from opparity._engine.plan import Plan
from opparity._engine.sources import Source
from opparity._engine.tally import Tally
from opparity._explain import programs
from opparity._explain.causes import Cause, Explainer
from opparity._explain.lab import Budget

Apply = Callable[[], None]
Task = Callable[[Lane], Apply]
"""Runs on a lane, in any thread, and returns what the coordinator's thread must do with the answer."""
_MOST_TOP_UP = 10
_MOST_DEATHS = {Status.TIMEOUT: 3, Status.CRASH: 40}


@dataclass(frozen=True)
class Shared:
    bench: Bench
    folder: ReproFolder
    emit: events.Subscriber
    deadline: float | None = None
    ledger: Ledger = field(default_factory=Ledger)


class Campaign:
    def __init__(self, source: Source, shared: Shared) -> None:
        self.source, self._shared = source, shared
        self.tally = Tally()
        self.findings: list[Finding] = []
        self.seconds = 0.0
        self.running = 0
        self.done = False
        self._plan: Plan | None = None
        self._batches: Iterator[tuple[Case | Key, ...]] = iter(())
        self._issued = 0
        self._topped_up = False
        self._stopped = False
        self._failures: list[tuple[int, Failure]] = []

    @property
    def has_failures(self) -> bool:
        return bool(self._failures) and not self.done

    def next_task(self, searching: bool) -> Task | None:
        """None when the campaign is done or is waiting for its running tasks."""
        if self.done or (self._plan is None and self.running):
            return None
        if self._plan is None:
            return self._make_plan if searching else self._explain
        if searching and not self._stopped and (items := self._next_batch(self._plan)):
            self._issued += len(items)
            return functools.partial(self._search, items, self._issued - len(items))
        return None if self.running else self._explain

    def _next_batch(self, plan: Plan) -> tuple[Case | Key, ...] | None:
        items = next(self._batches, None)
        if items is None and not self.running and not self._topped_up and plan.space and not self.source.is_catalog_op:
            # A kernel that takes few of the calls would otherwise be tried on few.
            self._topped_up = True
            taken = 1 - self.tally.counts[Status.UNSUPPORTED] / max(self._issued, 1)
            if taken < 0.5 and self._shared.bench.settings.cases is None:
                end = plan.budget * min(_MOST_TOP_UP, math.ceil(0.5 / max(taken, 1e-9)))
                self._shared.emit(events.Planned(end - plan.budget))
                self._batches = plan.tasks(plan.budget, end)
                items = next(self._batches, None)
        return items

    def _make_plan(self, lane: Lane) -> Apply:
        bench, op = self._shared.bench, self.source.entry
        if isinstance(op, Composite) and not self.source.is_catalog_op:
            raise UsageError(
                f"{op.name} generates programs, so no one function can implement it or be its reference. "
                "Check it on a target, or check your fused function on inputs of your own."
            )

        def evaluate(cases: Sequence[Case], checks: frozenset[Check]) -> list[Outcome]:
            return lane.evaluate(Request(self.source, checks, tuple(cases)))

        if op is None:
            made = plan.for_inputs(lane.call(Bench.given, self.source), bench, evaluate)
        else:
            made = plan.for_op(self.source, op, bench, evaluate)

        def apply() -> None:
            self._plan = made
            endless = self._shared.deadline is not None and bench.settings.cases is None
            self._batches = made.tasks(0, None if endless else made.budget)
            self.tally.notes |= dict.fromkeys(made.notes)
            self._shared.emit(events.Planned(made.budget))

        return apply

    def _search(self, items: tuple[Case | Key, ...], start: int, lane: Lane) -> Apply:
        assert self._plan is not None
        outcomes = lane.evaluate(Request(self.source, self._plan.checks, items, self._plan.space))

        def apply() -> None:
            for number, outcome in zip(itertools.count(start), outcomes):
                self.tally.add(outcome)
                self._failures += [(number, outcome.failure)] if outcome.failure else []
            for status, most in _MOST_DEATHS.items():
                if self.tally.counts[status] >= most:
                    self._stopped = True
                    self.tally.notes[
                        f"{self.source.name} was stopped early, after {most} or more cases of {status}"
                    ] = None
            self._shared.emit(events.Judged(self.source.name, len(outcomes)))

        return apply

    def _explain(self, lane: Lane) -> Apply:
        shared = self._shared
        findings: list[Finding] = []
        if self._failures:
            shared.emit(events.Explaining(self.source.name))
            failures = [failure for _, failure in sorted(self._failures, key=lambda numbered: numbered[0])]
            for cause in self._explainer(lane).causes(failures):
                self._report(*self._attributed(cause, lane), lane, findings)

        def apply() -> None:
            self.done, self.findings, self._failures = True, findings, []
            self.tally.close()
            shared.emit(events.Finished(self.source.name, dict(self.tally.counts), tuple(findings)))

        return apply

    def _attributed(self, cause: Cause, lane: Lane) -> tuple[Source, Cause]:
        """A program that shrank to one call is that operator's finding, if the plain call fails too."""
        call = programs.single_call(cause.failure.ran)
        if call is None or self._plan is None:
            return self.source, cause
        source, checks = Source(call.op), self._plan.checks

        def evaluate(cases: Sequence[Case]) -> list[Outcome]:
            return lane.evaluate(Request(source, checks, tuple(cases)))

        failure = evaluate([call])[0].failure
        if failure is None:
            return self.source, cause
        (own,) = replace(self._explainer(lane), evaluate=evaluate, replay=None, free_shapes=True).causes([failure])
        return source, replace(own, members=cause.members)

    def _report(self, source: Source, cause: Cause, lane: Lane, findings: list[Finding]) -> None:
        """The same operators failing in the same way are one finding, whichever entry generated them."""
        shared, failure = self._shared, cause.failure
        key: tuple[object, ...] = (source.name if source.is_catalog_op else source, *cause.key)
        if programs.is_generated(failure.case) and cause.trigger.key:
            # Whether a wrong write shows in an input or in an output depends on what the program returns.
            symptom = failure.mismatch.symptom.replace("input", "output")
            key = (failure.mismatch.check is Check.GRADIENT, symptom, *cause.trigger.key)
        shared.ledger.enter(key, cause, findings, lambda: finding_for(cause, source, shared.bench, lane, shared.folder))

    def _explainer(self, lane: Lane) -> Explainer:
        assert self._plan is not None
        bench, op, made = self._shared.bench, self.source.entry, self._plan
        batches = bench.target.batch_size > 1
        budget = (
            Budget(40, 400, bench.target.batch_size, self._shared.deadline)
            if batches
            else Budget(500, 1200, 1, self._shared.deadline)
        )
        replay = None
        if op is not None and made.space is not None:
            replay = Generator(op.name, op.generate, made.space, bench.settings.seed, bench.target.place).replay

        def evaluate(cases: Sequence[Case]) -> list[Outcome]:
            return lane.evaluate(Request(self.source, made.checks, tuple(cases)))

        return Explainer(evaluate, budget, replay, op is None or op.source == "opinfo", bench.settings.shrink)
