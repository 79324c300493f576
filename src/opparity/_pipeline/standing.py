"""A worker that is kept from one run to the next, for a front that checks one operator at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opparity._catalog import lookup
from opparity._catalog.op import Op
from opparity._core.settings import Settings
from opparity._pipeline import schedule
from opparity._pipeline.context import RunContext
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.isolation import SubprocessExecutor
from opparity._pipeline.run_log import RunState
from opparity._pipeline.sources import Source
from opparity._store.totals import RunTotals
from opparity._workers import forkserver


class Standing:
    def __init__(self, imports: Sequence[str], timeout: float) -> None:
        self._imports, self._timeout = imports, timeout
        self._kept: tuple[Settings, SubprocessExecutor] | None = None

    def has(self, op: Op, settings: Settings) -> bool:
        """An operator that was declared in this process, and not by an import, is unknown to a worker."""
        with self._executor(settings) as executor:
            return op.source == "opinfo" or executor.call(_declares, op.name)

    def run(self, source: Source, settings: Settings, folder: ReproFolder) -> tuple[RunTotals, Sequence[str]]:
        """The run's records and its notes."""
        context = RunContext(settings, self._imports, self._timeout)
        with self._executor(settings) as executor:
            shared = RunState(context, folder, lambda event: None)
            return schedule.work([source], shared, [executor], threaded=False), context.runner.notes

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
        self._kept = None

    @contextlib.contextmanager
    def _executor(self, settings: Settings) -> Iterator[SubprocessExecutor]:
        # Only the coordinator reads the dtypes, so one worker serves them all.
        theirs = replace(settings, dtypes=None)
        if self._kept is None or self._kept[0] != theirs:
            self.close()
            forkserver.start()
            self._kept = theirs, SubprocessExecutor(RunContext(theirs, self._imports, self._timeout))
        try:
            yield self._kept[1]
        except BaseException:
            # It may be in the middle of an answer, which the next run would take for its own.
            self.close()
            raise


def _declares(context: RunContext, name: str) -> bool:
    return name in lookup.native()
