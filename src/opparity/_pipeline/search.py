"""One subject's batches. They may finish in any order and are counted in sequence, so timing decides nothing."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from opparity._cases.case import Case
from opparity._cases.generate import Key
from opparity._checks.outcome import Outcome
from opparity._core import events
from opparity._core.vocabulary import Status
from opparity._pipeline import failures
from opparity._pipeline.batches import batch_of
from opparity._pipeline.executors import MOST_DEATHS
from opparity._pipeline.plan import Plan
from opparity._pipeline.run_log import RunLog, RunState
from opparity._store.records import Batch, Planned, Tried
from opparity._store.tally import Tally

_MOST_TOP_UP = 10
_MOST_WAITING = 16
"""Finished batches that wait for a slow one before them."""


class Search:
    def __init__(self, name: str, shared: RunState, run_log: RunLog) -> None:
        self.sample = failures.Sample(compressed=shared.limit is not None)
        self._name, self._shared, self._run_log = name, shared, run_log
        self._seen: set[int] = set()
        self._waiting: dict[int, tuple[Sequence[Outcome], float, tuple[Tried, ...]]] = {}
        self._issued = 0

    @property
    def tally(self) -> Tally:
        return self._run_log.totals.tallies[self._name]

    def restore(self, batch: Batch) -> None:
        self._seen.update(batch.signatures)
        self.sample.admit(failures.decode(batch.failures or {}))
        self.sample.set_aside.update({(rest.check, rest.symptom): rest.cases for rest in batch.set_aside})
        self._issued += batch.drawn

    def begin(self, plan: Plan, tops_up: bool) -> None:
        self._plan, self._tops_up = plan, tops_up
        if not self._issued:
            self._run_log.write(Planned(self._name, plan.budget, notes=plan.notes))
        self._shared.emit(events.Planned(max(self.tally.planned - self._issued, 0)))

    def next_batch(self) -> tuple[int, tuple[Case | Key, ...]] | None:
        if self._reason_to_stop() or len(self._waiting) >= _MOST_WAITING:
            return None
        endless = self._shared.limit is not None and self._shared.context.settings.cases is None
        items = self._plan.batch(self._issued, None if endless else self.tally.planned)
        if not items and self._top_up():
            items = self._plan.batch(self._issued, self.tally.planned)
        self._issued += len(items)
        return (self._issued - len(items), items) if items else None

    def take(self, start: int, outcomes: Sequence[Outcome], seconds: float, tried: tuple[Tried, ...]) -> None:
        """Batches after the one that stops the search are dropped, since one worker would not have run them."""
        self._waiting[start] = outcomes, seconds, tried
        while self.tally.drawn in self._waiting and not self._reason_to_stop():
            batch = self._summed_up(*self._waiting.pop(self.tally.drawn))
            self._run_log.write(batch)
            self._shared.emit(events.Judged(self._name, batch.drawn))

    def _top_up(self) -> bool:
        """A kernel that takes few of the calls would otherwise be tried on few."""
        tally = self.tally
        taken = 1 - tally.counts[Status.UNSUPPORTED] / max(tally.drawn, 1)
        if not self._tops_up or tally.topped_up or tally.drawn < self._issued or taken >= 0.5:
            return False
        more = self._plan.budget * (min(_MOST_TOP_UP, math.ceil(0.5 / max(taken, 1e-9))) - 1)
        self._run_log.write(Planned(self._name, more, top_up=True))
        self._shared.emit(events.Planned(more))
        return True

    def _summed_up(self, outcomes: Sequence[Outcome], seconds: float, tried: tuple[Tried, ...]) -> Batch:
        batch = batch_of(self._name, self.tally.drawn, outcomes, self._seen)
        reason = self._reason_to_stop(outcomes, tried)
        kept, set_aside = self.sample.admit(outcome.failure for outcome in outcomes if outcome.failure)
        # A user's own inputs are one batch, and may hold a model's weights.
        storable = self._shared.store is not None and self._plan.space is not None
        return structs.replace(
            batch,
            seconds=round(seconds, 4),
            elapsed=self._run_log.elapsed,
            notes=(*batch.notes, *[f"{self._name} was stopped early, after {reason}"] * bool(reason)),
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
