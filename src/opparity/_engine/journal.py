"""What the campaigns of one run share: its means, its clock and its records."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from opparity._core import events
from opparity._engine.bench import Bench
from opparity._engine.findings import ReproFolder
from opparity._store.folder import RunFolder
from opparity._store.ledger import Ledger
from opparity._store.records import Record, Shard


@dataclass(frozen=True)
class Shared:
    bench: Bench
    folder: ReproFolder
    emit: events.Subscriber
    limit: float | None = None
    """Seconds for the whole run, those before a resume included."""
    began: float = field(default_factory=time.monotonic)
    store: RunFolder | None = None
    shard: Shard = field(default_factory=Shard)
    notes: tuple[str, ...] = ()


class Journal:
    """Only the coordinator's thread writes to it."""

    def __init__(self, names: Iterable[str], shared: Shared) -> None:
        self.ledger, self._store = Ledger(names), shared.store
        if self._store:
            self._store.replay(self.ledger.add)
        self.start = shared.began - self.ledger.elapsed

    @property
    def elapsed(self) -> float:
        return round(time.monotonic() - self.start, 3)

    def write(self, record: Record) -> None:
        self.ledger.add(record)
        if self._store:
            self._store.append(record)
