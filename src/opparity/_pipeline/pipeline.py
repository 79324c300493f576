"""The one way from subjects to a result: plan, judge, triage and record, on whichever executors there are."""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from opparity._core import events
from opparity._core.result import Result
from opparity._core.settings import Settings
from opparity._pipeline import plan, usage
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import InProcessExecutor, SubprocessExecutor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.subject_run import Apply, SubjectRun, Task
from opparity._pipeline.suites import Suite, by_name
from opparity._pipeline.triage import Allowance
from opparity._store.folder import RunFolder
from opparity._store.records import Batch, Planned, Record, Shard
from opparity._store.totals import RunTotals
from opparity._workers.process import Worker

_SEARCH_SHARE = 0.6
"""Of a time limit, for a subject that has failures to shrink in the rest."""
_SHRINK_SHARE = 0.6
"""Of a subject's time for explaining. The rest is for running its repros."""
_GRACE_SECONDS = 3
"""How far the run of a repro may pass the limit."""


class Pipeline:
    """One run. Making it loads the imports and the target, so operators can be looked up afterwards."""

    def __init__(
        self,
        settings: Settings,
        imports: Sequence[str] = (),
        timeout: float | None = None,
        *,
        repros: ReproFolder | None = None,
        emit: events.Subscriber = lambda event: None,
        store: RunFolder | None = None,
        elsewhere: bool = False,
    ) -> None:
        """`timeout` is for one case in a worker. Workers that are `elsewhere` have a device that we may lack."""
        plan.dtypes_named(settings.dtypes or ())
        self.context = RunContext(settings, imports, timeout, elsewhere=elsewhere)
        self.repros, self.emit, self.store = repros or ReproFolder(), emit, store
        self.totals, self.start = RunTotals(()), time.monotonic()

    def run(
        self,
        suites: Sequence[Suite],
        workers: Sequence[Worker] = (),
        *,
        limit: float | None = None,
        began: float | None = None,
        shard: Shard | None = None,
        notes: Sequence[str] = (),
    ) -> Result:
        """Judges the suites on the workers, which stay open, or in this thread if there are none.

        `limit` is the seconds for the whole run, counted from `began`, and with those before a resume.
        """
        names, limit = by_name(suites), limit or self.context.settings.time_limit
        ours = {name: names[name] for n, name in enumerate(names) if shard is None or shard.owns(n)}
        self.totals, self.start = RunTotals(ours), began or time.monotonic()
        if limit is not None and workers:
            # Loading PyTorch counts against the limit, but never takes more than half of it.
            SubprocessExecutor(self.context, workers[-1]).call(RunContext.ready)
            self.start = max(self.start, time.monotonic() - limit / 2)
        if self.store:
            self.store.replay(self.totals.add)
        self.start -= self.totals.elapsed
        share = limit and limit * min(1, max(len(workers), 1) / len(ours))
        with contextlib.closing(self.context.target):
            _Scheduler(self, self._unfinished(ours, share), workers, limit).run()
        notes = [*(note for suite in ours.values() for note in suite.notes), *notes, *self.context.runner.notes]
        result = self.totals.result(self.context.settings, notes, [name for name in names if name not in ours])
        return replace(result, layers=tuple(layer for suite in ours.values() for layer in suite.layers))

    @property
    def elapsed(self) -> float:
        return round(time.monotonic() - self.start, 3)

    def write(self, record: Record) -> None:
        """Counts a record and stores it. Only the coordinator's thread may."""
        self.totals.add(record)
        if self.store:
            self.store.append(record)

    def _unfinished(self, suites: dict[str, Suite], share: float | None) -> list[SubjectRun]:
        """The subjects that are still to be done, each where an earlier run left it."""
        tallies, runs = self.totals.tallies, {}
        for name, tally in tallies.items():
            if tally.finished:
                findings = tuple(claim.finding for claim in tally.findings if claim.finding)
                self.emit(events.Finished(name, dict(tally.counts), findings))
            else:
                runs[name] = SubjectRun(name, suites[name], self, share)
        resumed = {name for name in runs if tallies[name].drawn and tallies[name].resumable}

        def restore(record: Record) -> None:
            name = record.subject
            if name in resumed and isinstance(record, Batch):
                runs[name].restore(record)
            elif name in resumed and isinstance(record, Planned) and not record.top_up:
                runs[name] = SubjectRun(name, suites[name], self, share)

        if self.store and resumed:
            self.store.replay(restore)
        for name in runs.keys() - resumed:
            if tallies[name].drawn:
                self.write(Planned(name, 0, named=suites[name].named))
        return list(runs.values())


class _Scheduler:
    """Hands the subjects' tasks to workers until all are done."""

    def __init__(
        self, pipeline: Pipeline, runs: list[SubjectRun], workers: Sequence[Worker], limit: float | None
    ) -> None:
        self._pipeline, self._limit = pipeline, limit
        self._open = runs if limit is None else sorted(runs, key=lambda run: usage.rank(run.suite.source))
        self._idle: list[Worker | None] = list(workers) or [None]
        self._width = len(self._idle)
        self._answers: queue.Queue[tuple[SubjectRun, Worker | None, Apply | BaseException]] = queue.Queue()

    def run(self) -> None:
        try:
            self._run()
        except KeyboardInterrupt:
            for run in self._open:
                run.report_unexplained()
            raise

    def _run(self) -> None:
        while self._open:
            while self._idle and (chosen := self._choose()):
                run, task = chosen
                run.running += 1
                work = (run, task, self._idle.pop())
                if self._width > 1:
                    threading.Thread(target=self._perform, args=work, daemon=True).start()
                else:
                    self._perform(*work)
            run, worker, answer = self._answers.get()
            if isinstance(answer, BaseException):
                raise answer
            self._idle.append(worker)
            run.running -= 1
            answer()
            if run.tally.finished:
                self._open.remove(run)

    def _choose(self) -> tuple[SubjectRun, Task] | None:
        """In order; or under a time limit, whichever must be explained and then whichever has had the least time.

        Workers share a subject only when they must, since each has to generate all its earlier signatures.
        """
        now = time.monotonic()
        if self._limit is None:
            order = sorted(self._open, key=lambda run: run.running)
        else:
            order = sorted(self._open, key=lambda run: (self._searches(run, now), run.running, run.tally.seconds))
        for run in order:
            until = self._moment((1 + _SEARCH_SHARE) / 2 if run.has_failures else 1)
            if task := run.next_task(self._searches(run, now), until, self._allowance):
                return run, task
        return None

    def _searches(self, run: SubjectRun, now: float) -> bool:
        end = self._moment(_SEARCH_SHARE if run.has_failures else 1)
        return end is None or now < end

    def _allowance(self) -> Allowance:
        """An even share of the time that is left, among the subjects that have failures."""
        if (end := self._moment(1)) is None:
            return Allowance()
        now = time.monotonic()
        share = max(end - now, 0) * self._width / max(sum(run.has_failures for run in self._open), self._width)
        return Allowance(now + _SHRINK_SHARE * share, min(now + share, end) + _GRACE_SECONDS)

    def _moment(self, share: float) -> float | None:
        return None if self._limit is None else self._pipeline.start + share * self._limit

    def _perform(self, run: SubjectRun, task: Task, worker: Worker | None) -> None:
        context = self._pipeline.context
        try:
            executor = SubprocessExecutor(context, worker, run.suite.source) if worker else InProcessExecutor(context)
            answer: Apply | BaseException = task(executor)
        except BaseException as error:
            answer = error
        self._answers.put((run, worker, answer))
