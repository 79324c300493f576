"""The stages of the work on one subject: plan, search, explain."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from opparity._cases.case import Case
from opparity._cases.generate import Key
from opparity._catalog.op import Op
from opparity._catalog.tracing import Composite
from opparity._checks.outcome import Outcome
from opparity._core import events
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Check
from opparity._pipeline import known, plan
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.plan import Plan
from opparity._pipeline.run_log import RunLog
from opparity._pipeline.run_log import RunState as RunState
from opparity._pipeline.search import Search
from opparity._pipeline.sources import Source
from opparity._pipeline.triage import Allowance, Triage
from opparity._store.records import FindingRecord, Finished

Apply = Callable[[], None]
Task = Callable[[Executor], Apply]
"""Runs on an executor, in any thread, and returns what the coordinator's thread must do with the answer."""


class _OutOfTime(Exception):
    pass


class SubjectRun:
    def __init__(self, name: str, source: Source, shared: RunState, run_log: RunLog, share: float | None) -> None:
        """`share` is the seconds that the subject can expect, in a run with a time limit."""
        self.name, self._source, self._shared, self._run_log, self._share = name, source, shared, run_log, share
        self.search = Search(name, shared, run_log)
        self.running = 0
        self._plan: Plan | None = None

    @property
    def done(self) -> bool:
        return self.search.tally.finished

    @property
    def has_failures(self) -> bool:
        return bool(self.search.sample)

    def next_task(self, searching: bool, until: float | None, allowance: Callable[[], Allowance]) -> Task | None:
        """None when it is waiting for its running tasks. A batch is cut short at `until`."""
        if self._plan is None and self.running:
            return None
        if self._plan is None and (searching or self.has_failures):
            return functools.partial(self._make_plan, None if self.has_failures else until)
        if searching and (batch := self.search.next_batch()):
            return functools.partial(self._search, *batch, until)
        if self.running:
            return None
        if self._plan is None or not self.has_failures:
            return lambda executor: functools.partial(self._finish, ())
        self._shared.emit(events.Explaining(self.name))
        return functools.partial(self._explain, self._plan, allowance())

    def _make_plan(self, until: float | None, executor: Executor) -> Apply:
        context, source, op = self._shared.context, self._source, self._source.entry
        if isinstance(op, Composite) and not source.is_catalog_op:
            raise UsageError(
                f"{op.name} generates programs, so no one function can implement it or be its reference. "
                "Check it on a target, or check your fused function on inputs of your own."
            )

        def evaluate(cases: Sequence[Case], checks: frozenset[Check]) -> list[Outcome]:
            outcomes = executor.evaluate(Request(source, checks, tuple(cases), scope=self.name, until=until))
            if until is not None and time.monotonic() > until:
                raise _OutOfTime
            return outcomes

        try:
            if op is None:
                made = plan.for_inputs(executor.call(RunContext.given, source), context, evaluate)
            else:
                made = plan.for_op(source, op, context, evaluate, self._dtypes(op, executor))
        except _OutOfTime:
            made = Plan(frozenset(), notes=(f"the time limit came during the first calls of {self.name}",))

        def apply() -> None:
            self._plan = made if self._share is None else made.within(self._share, context.target)
            tops_up = made.space is not None and not source.is_catalog_op and context.settings.cases is None
            self.search.begin(self._plan, tops_up)

        return apply

    def _dtypes(self, op: Op, executor: Executor) -> tuple[torch.dtype, ...]:
        """If trying them kills the reference, the search will pin that on a case."""
        try:
            return executor.call(plan.try_dtypes, self._source)
        except WorkerLost:
            return tuple(op.dtypes)

    def _search(self, start: int, items: tuple[Case | Key, ...], until: float | None, executor: Executor) -> Apply:
        assert self._plan is not None
        began, space = time.monotonic(), self._plan.space
        request = Request(self._source, self._plan.checks, (), space, f"{self.name}/{start}", until)
        parts = [items]
        if space is None and isinstance(items[0], Case) and items[0].backward is None:
            # The user's call gets a graph to itself: the one that planning built, if that was on this executor.
            request, parts = replace(request, scope=self.name), [items[:1], items[1:]]
        outcomes = [outcome for part in parts if part for outcome in executor.evaluate(replace(request, items=part))]
        settings = self._shared.context.settings
        outcomes, tried = known.sifted(outcomes, replace(request, items=items), self.name, settings, executor)
        return functools.partial(self.search.take, start, outcomes, time.monotonic() - began, tried)

    def _explain(self, made: Plan, allowance: Allowance, executor: Executor) -> Apply:
        triage = Triage(self.name, self._source, made, self._shared, executor, allowance)
        claims = triage.claims(self.search.sample, lambda key: self._run_log.totals.is_reported(key, self.name))
        return functools.partial(self._finish, claims)

    def _finish(self, claims: Sequence[FindingRecord]) -> None:
        run_log, tally = self._run_log, self.search.tally
        fresh = tuple(claim.finding for claim in claims if claim.finding and not run_log.totals.is_reported(claim.key))
        met = dict.fromkeys(claim.key for claim in claims if run_log.totals.is_reported(claim.key))
        earlier = tuple(run_log.totals.finding(key) for key in met)
        run_log.write(Finished(self.name, tally.drawn, run_log.elapsed, tuple(claims)))
        self._shared.emit(events.Finished(self.name, dict(tally.counts), fresh, earlier))
