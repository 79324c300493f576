"""The stages of the work on one subject: plan, search, explain.

Its batches may finish in any order and are counted in sequence, so timing decides nothing.
"""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import structs

from opparity._cases.case import Case
from opparity._cases.generate import Key
from opparity._checks.outcome import Outcome
from opparity._core import events
from opparity._core.vocabulary import Status, rank
from opparity._pipeline import failures
from opparity._pipeline.batches import batch_of
from opparity._pipeline.context import Request
from opparity._pipeline.executors import MOST_DEATHS, Executor
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.suites import Suite
from opparity._pipeline.triage import Allowance, Triage
from opparity._store.records import Batch, FindingRecord, Finished, Planned, Tried
from opparity._store.tally import Tally

if TYPE_CHECKING:
    from opparity._pipeline.pipeline import Pipeline

Apply = Callable[[], None]
Task = Callable[[Executor], Apply]
"""Runs on an executor, in any thread, and returns what the coordinator's thread must do with the answer."""

_MOST_TOP_UP = 10
_MOST_WAITING = 16
"""Finished batches that wait for a slow one before them."""


class SubjectRun:
    def __init__(self, name: str, suite: Suite, pipeline: "Pipeline", share: float | None) -> None:
        """`share` is the seconds that the subject can expect, in a run with a time limit."""
        self.name, self.suite, self._pipeline, self._share = name, suite, pipeline, share
        self.running = 0
        self._settings = pipeline.context.settings
        self._sample = failures.FailureSample(compressed=share is not None)
        self._plan: Plan | None = None
        self._seen: set[int] = set()
        self._waiting: dict[int, tuple[Sequence[Outcome], float, tuple[Tried, ...]]] = {}
        self._issued = 0

    @property
    def tally(self) -> Tally:
        return self._pipeline.totals.tallies[self.name]

    @property
    def has_failures(self) -> bool:
        return bool(self._sample)

    def restore(self, batch: Batch) -> None:
        """Takes in a batch of an earlier run."""
        self._seen.update(batch.signatures)
        self._sample.admit(failures.decode(batch.failures or {}))
        self._sample.set_aside.update({(rest.check, rest.symptom): rest.cases for rest in batch.set_aside})
        self._issued += batch.drawn

    def report_unexplained(self) -> None:
        """For a run that is stopped before its failures have become findings."""
        if found := self._sample.failures():
            worst = max(found, key=lambda failure: rank(failure.severity))
            count = len(found) + self._sample.set_aside.total()
            self._pipeline.emit(events.Unexplained(self.name, count, worst.mismatch.message))

    def next_task(self, searching: bool, until: float | None, allowance: Callable[[], Allowance]) -> Task | None:
        """None when it is waiting for its running tasks. A batch is cut short at `until`."""
        if self._plan is None:
            if self.running:
                return None
            if searching or self.has_failures:
                return functools.partial(self._make_plan, None if self.has_failures else until)
            return lambda executor: functools.partial(self._finish, ())
        if searching and (batch := self._next_batch(self._plan)):
            return functools.partial(self._search, self._plan, *batch, until)
        if self.running:
            return None
        if self.has_failures:
            self._pipeline.emit(events.Explaining(self.name))
        return functools.partial(self._explain, self._plan, allowance() if self.has_failures else Allowance())

    def _make_plan(self, until: float | None, executor: Executor) -> Apply:
        return functools.partial(self._begin, self.suite.plan(executor, until))

    def _begin(self, plan: Plan) -> None:
        self._plan = plan if self._share is None else plan.within(self._share, self._pipeline.context.target)
        if not self._issued:
            self._pipeline.write(Planned(self.name, plan.budget, notes=plan.notes, named=self.suite.named))
        self._pipeline.emit(events.Planned(max(self.tally.planned - self._issued, 0)))

    def _next_batch(self, plan: Plan) -> tuple[int, tuple[Case | Key, ...]] | None:
        """Where the batch starts, and its cases. A plan that generates none is one batch, even if it lists none."""
        if self._reason_to_stop() or len(self._waiting) >= _MOST_WAITING:
            return None
        if plan.space is None:
            first, self._issued = not self._issued, 1
            return (0, plan.cases) if first else None
        endless = self._share is not None and self._settings.cases is None and self._settings.time_limit is None
        items = plan.batch(self._issued, None if endless else self.tally.planned)
        if not items and self._top_up(plan):
            items = plan.batch(self._issued, self.tally.planned)
        self._issued += len(items)
        return (self._issued - len(items), items) if items else None

    def _top_up(self, plan: Plan) -> bool:
        """Plans more cases for a user's kernel that takes few of the calls, and would otherwise be tried on few."""
        tally = self.tally
        taken = 1 - tally.counts[Status.UNSUPPORTED] / max(tally.drawn, 1)
        fixed = self.suite.source.is_catalog_op or self._settings.cases is not None
        if fixed or tally.topped_up or tally.drawn < self._issued or taken >= 0.5:
            return False
        more = plan.budget * (min(_MOST_TOP_UP, math.ceil(0.5 / max(taken, 1e-9))) - 1)
        self._pipeline.write(Planned(self.name, more, top_up=True, named=self.suite.named))
        self._pipeline.emit(events.Planned(more))
        return True

    def _search(
        self, plan: Plan, start: int, items: tuple[Case | Key, ...], until: float | None, executor: Executor
    ) -> Apply:
        began, known = time.monotonic(), KnownFailures(self.name, executor)
        request = Request(self.suite.source, plan.checks, items, plan.space, f"{self.name}/{start}", until)
        outcomes = self.suite.search(executor, request, known)
        return functools.partial(self._take, start, outcomes, time.monotonic() - began, known.tried)

    def _take(self, start: int, outcomes: Sequence[Outcome], seconds: float, tried: tuple[Tried, ...]) -> None:
        """Batches after the one that stops the search are dropped, since one worker would not have run them."""
        if outcomes:
            self._waiting[start] = outcomes, seconds, tried
        while self.tally.drawn in self._waiting and not self._reason_to_stop():
            batch = self._summed_up(*self._waiting.pop(self.tally.drawn))
            self._pipeline.write(batch)
            self._pipeline.emit(events.Judged(self.name, batch.drawn))

    def _summed_up(self, outcomes: Sequence[Outcome], seconds: float, tried: tuple[Tried, ...]) -> Batch:
        batch = batch_of(self.name, self.tally.drawn, outcomes, self._seen)
        generated = self._plan is not None and self._plan.space is not None
        reason = generated and self._reason_to_stop(outcomes, tried)
        kept, set_aside = self._sample.admit(outcome.failure for outcome in outcomes if outcome.failure)
        # A user's own inputs are one batch, and may hold a model's weights.
        storable = self._pipeline.store is not None and generated
        return structs.replace(
            batch,
            seconds=round(seconds, 4),
            elapsed=self._pipeline.elapsed,
            notes=(*batch.notes, f"{self.name} was stopped early, after {reason}") if reason else batch.notes,
            set_aside=set_aside,
            failures=failures.encode(kept) if storable or not kept else None,
            tried=tried,
        )

    def _reason_to_stop(self, outcomes: Sequence[Outcome] = (), tried: Sequence[Tried] = ()) -> str | None:
        """A known hang takes as long as any other. A known crash is quick, and must not end the search for others."""
        counts = self.tally.counts + Counter(outcome.status for outcome in outcomes if outcome.status)
        counts[Status.TIMEOUT] += self.tally.known_hangs + sum(one.hung for one in tried)
        reasons = (f"{most} or more cases of {kind}" for kind, most in MOST_DEATHS.items() if counts[kind] >= most)
        return next(reasons, None)

    def _explain(self, plan: Plan, allowance: Allowance, executor: Executor) -> Apply:
        suite, is_reported = self.suite, functools.partial(self._pipeline.totals.is_reported, before=self.name)
        repros, passed = self._pipeline.repros, self.tally.counts[Status.PASS]
        triage = Triage(self.name, suite.source, suite, plan, executor, repros, allowance, is_reported, passed)
        return functools.partial(self._finish, suite.claims(triage, self._sample))

    def _finish(self, claims: Sequence[FindingRecord]) -> None:
        pipeline, totals, tally = self._pipeline, self._pipeline.totals, self.tally
        if self._plan is None and self.suite.named and not self._issued:
            pipeline.write(Planned(self.name, 0, named=True))
        fresh = tuple(claim.finding for claim in claims if claim.finding and not totals.is_reported(claim.key))
        met = dict.fromkeys(claim.key for claim in claims if totals.is_reported(claim.key))
        earlier = tuple(totals.finding(key) for key in met)
        pipeline.write(Finished(self.name, tally.drawn, pipeline.elapsed, tuple(claims)))
        pipeline.emit(events.Finished(self.name, dict(tally.counts), fresh, earlier))
