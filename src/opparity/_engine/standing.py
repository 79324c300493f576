"""A worker that is kept from one run to the next, for a front that checks one operator at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opparity._catalog import lookup
from opparity._catalog.op import Op
from opparity._core.settings import Settings
from opparity._engine import forkserver, schedule
from opparity._engine.bench import Bench
from opparity._engine.findings import ReproFolder
from opparity._engine.isolation import WorkerLane
from opparity._engine.journal import Shared
from opparity._engine.sources import Source
from opparity._store.ledger import Ledger


class Standing:
    def __init__(self, imports: Sequence[str], timeout: float) -> None:
        self._imports, self._timeout = imports, timeout
        self._kept: tuple[Settings, WorkerLane] | None = None

    def has(self, op: Op, settings: Settings) -> bool:
        """An operator that was declared in this process, and not by an import, is unknown to a worker."""
        with self._lane(settings) as lane:
            return op.source == "opinfo" or lane.call(_declares, op.name)

    def run(self, source: Source, settings: Settings, folder: ReproFolder) -> tuple[Ledger, Sequence[str]]:
        """The run's records and its notes."""
        bench = Bench(settings, self._imports, self._timeout)
        with self._lane(settings) as lane:
            shared = Shared(bench, folder, lambda event: None)
            return schedule.work([source], shared, [lane], threaded=False), bench.runner.notes

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
        self._kept = None

    @contextlib.contextmanager
    def _lane(self, settings: Settings) -> Iterator[WorkerLane]:
        # Only the coordinator reads the dtypes, so one worker serves them all.
        theirs = replace(settings, dtypes=None)
        if self._kept is None or self._kept[0] != theirs:
            self.close()
            forkserver.start()
            self._kept = theirs, WorkerLane(Bench(theirs, self._imports, self._timeout))
        try:
            yield self._kept[1]
        except BaseException:
            # It may be in the middle of an answer, which the next run would take for its own.
            self.close()
            raise


def _declares(bench: Bench, name: str) -> bool:
    return name in lookup.native()
