"""Hands the subjects' tasks to executors until all are done."""

import queue
import threading
import time
from collections.abc import Sequence

from opparity._core import events
from opparity._core.result import Result
from opparity._pipeline.executors import Executor
from opparity._pipeline.run_log import RunLog, RunState
from opparity._pipeline.sources import Source, unique_names
from opparity._pipeline.subject_run import Apply, SubjectRun, Task
from opparity._pipeline.triage import Allowance
from opparity._store.records import Batch, Planned, Record
from opparity._store.totals import RunTotals

_SEARCH_SHARE = 0.6
"""Of a time limit, for a subject that has failures to shrink in the rest."""
_SHRINK_SHARE = 0.6
"""Of a subject's time for explaining. The rest is for running its repros."""
_GRACE_SECONDS = 3
"""How far the run of a repro may pass the limit."""


def run(sources: Sequence[Source], shared: RunState, executors: Sequence[Executor], threaded: bool) -> Result:
    try:
        totals = work(sources, shared, executors, threaded)
    finally:
        for executor in executors:
            executor.close()
    elsewhere = [name for name in unique_names(sources) if name not in totals.tallies]
    return totals.result(shared.context.settings, [*shared.context.runner.notes, *shared.notes], elsewhere)


def work(sources: Sequence[Source], shared: RunState, executors: Sequence[Executor], threaded: bool) -> RunTotals:
    """Leaves the executors open."""
    named = enumerate(zip(unique_names(sources), sources, strict=True))
    ours = {name: source for position, (name, source) in named if shared.shard.owns(position)}
    run_log = RunLog(ours, shared)
    _Scheduler(_open_subjects(ours, shared, run_log, len(executors)), executors, threaded, run_log.start, shared).run()
    return run_log.totals


def _open_subjects(sources: dict[str, Source], shared: RunState, run_log: RunLog, executors: int) -> list[SubjectRun]:
    """Those that are still to be done, each where an earlier run left it."""
    tallies, subject_runs = run_log.totals.tallies, {}
    share = shared.limit and shared.limit * min(1, executors / len(sources))
    for name, tally in tallies.items():
        if tally.finished:
            findings = tuple(claim.finding for claim in tally.claims if claim.finding)
            shared.emit(events.Finished(name, dict(tally.counts), findings))
        else:
            subject_runs[name] = SubjectRun(name, sources[name], shared, run_log, share)
    resumed = {name for name in subject_runs if tallies[name].drawn and tallies[name].resumable}

    def restore(record: Record) -> None:
        name = record.subject
        if name in resumed and isinstance(record, Batch):
            subject_runs[name].search.restore(record)
        elif name in resumed and isinstance(record, Planned) and not record.top_up:
            subject_runs[name] = SubjectRun(name, sources[name], shared, run_log, share)

    if shared.store and resumed:
        shared.store.replay(restore)
    for name in subject_runs.keys() - resumed:
        if tallies[name].drawn:
            run_log.write(Planned(name, 0))
    return list(subject_runs.values())


class _Scheduler:
    def __init__(
        self,
        subject_runs: list[SubjectRun],
        executors: Sequence[Executor],
        threaded: bool,
        start: float,
        shared: RunState,
    ) -> None:
        self._open, self._threaded, self._start, self._limit = subject_runs, threaded, start, shared.limit
        self._idle, self._executors = list(executors), len(executors)
        self._answers: queue.Queue[tuple[SubjectRun, Executor, Apply | BaseException]] = queue.Queue()

    def run(self) -> None:
        while self._open:
            while self._idle and (chosen := self._choose()):
                subject_run, task = chosen
                subject_run.running += 1
                work = (subject_run, task, self._idle.pop())
                if self._threaded:
                    threading.Thread(target=self._perform, args=work, daemon=True).start()
                else:
                    self._perform(*work)
            subject_run, executor, answer = self._answers.get()
            if isinstance(answer, BaseException):
                raise answer
            self._idle.append(executor)
            subject_run.running -= 1
            answer()
            if subject_run.done:
                self._open.remove(subject_run)

    def _choose(self) -> tuple[SubjectRun, Task] | None:
        """In order; or under a time limit, whichever must be explained and then whichever has had the least time.

        Executors share a subject only when they must, since each has to generate all its earlier signatures.
        """
        now = time.monotonic()
        if self._limit is None:
            order = sorted(self._open, key=lambda c: c.running)
        else:
            order = sorted(self._open, key=lambda c: (self._searches(c, now), c.running, c.search.tally.seconds))
        for subject_run in order:
            until = self._moment((1 + _SEARCH_SHARE) / 2 if subject_run.has_failures else 1)
            if task := subject_run.next_task(self._searches(subject_run, now), until, self._allowance):
                return subject_run, task
        return None

    def _searches(self, subject_run: SubjectRun, now: float) -> bool:
        end = self._moment(_SEARCH_SHARE if subject_run.has_failures else 1)
        return end is None or now < end

    def _allowance(self) -> Allowance:
        """An even share of the time that is left, among the subjects that have failures."""
        if (end := self._moment(1)) is None:
            return Allowance()
        now = time.monotonic()
        share = max(end - now, 0) * min(
            1, self._executors / sum(subject_run.has_failures for subject_run in self._open)
        )
        return Allowance(now + _SHRINK_SHARE * share, min(now + share, end) + _GRACE_SECONDS)

    def _moment(self, share: float) -> float | None:
        return None if self._limit is None else self._start + share * self._limit

    def _perform(self, subject_run: SubjectRun, task: Task, executor: Executor) -> None:
        try:
            answer: Apply | BaseException = task(executor)
        except BaseException as error:
            answer = error
        self._answers.put((subject_run, executor, answer))
