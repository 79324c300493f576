"""What the subjects of one run share: its means, its clock and its records."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from opparity._core import events
from opparity._pipeline.context import RunContext
from opparity._pipeline.findings import ReproFolder
from opparity._store.folder import RunFolder
from opparity._store.records import Record, Shard
from opparity._store.totals import RunTotals


@dataclass(frozen=True)
class RunState:
    context: RunContext
    folder: ReproFolder
    emit: events.Subscriber
    limit: float | None = None
    """Seconds for the whole run, those before a resume included."""
    began: float = field(default_factory=time.monotonic)
    store: RunFolder | None = None
    shard: Shard = field(default_factory=Shard)
    notes: tuple[str, ...] = ()


class RunLog:
    """Only the coordinator's thread writes to it."""

    def __init__(self, names: Iterable[str], shared: RunState) -> None:
        self.totals, self._store = RunTotals(names), shared.store
        if self._store:
            self._store.replay(self.totals.add)
        self.start = shared.began - self.totals.elapsed

    @property
    def elapsed(self) -> float:
        return round(time.monotonic() - self.start, 3)

    def write(self, record: Record) -> None:
        self.totals.add(record)
        if self._store:
            self._store.append(record)
