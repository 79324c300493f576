"""A lane backed by a worker process. A crash or hang is pinned on one case, and the rest are still judged."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import pebble

from opparity._checks.assess import failed
from opparity._checks.errors import died
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Status
from opparity._engine import worker
from opparity._engine.bench import Bench, Request
from opparity._engine.lanes import Returned

MOST_TIMEOUTS = 3
"""After this many in one request, its other cases are left out rather than waited for."""


class WorkerLane:
    def __init__(self, bench: Bench) -> None:
        """`bench` is the coordinator's, and only regenerates the case behind a crash."""
        assert bench.timeout is not None
        self._bench = bench
        self._folder = Path(tempfile.mkdtemp(prefix="opparity-worker-"))
        self._setup = worker.Setup(bench.settings, bench.imports, bench.timeout, self._folder)
        self._context = multiprocessing.get_context("forkserver")
        self._lifeline = self._context.Pipe(duplex=False)
        self._pool: pebble.ProcessPool | None = None
        self._closed = False
        self._log = ""
        (self._folder / "crumb").touch()

    def call(self, method: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
        try:
            return self._submit(method, *args, **kwargs)
        except pebble.ProcessExpired as death:
            raise UsageError(
                f"A worker {_fate(death.exitcode)} while loading the subject.{self._last_words()}"
            ) from None

    def evaluate(self, request: Request) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        pending = [list(range(len(request.items)))]
        while pending and sum(o.status is Status.TIMEOUT for o in outcomes.values()) < MOST_TIMEOUTS:
            part = pending.pop()
            try:
                done = self._submit(worker.evaluate, replace(request, items=tuple(request.items[i] for i in part)))
                outcomes |= zip(part, done, strict=True)
                continue
            except pebble.ProcessExpired as death:
                phase, positions, _ = worker.read_crumb(self._folder)
                suspects = [part[position] for position in positions]
                if not suspects:
                    raise UsageError(
                        f"A worker {_fate(death.exitcode)} before any case ran.{self._last_words()}"
                    ) from None
                if len(suspects) == 1:
                    outcomes[suspects[0]] = self._death(request, suspects[0], phase, death.exitcode)
            # What ran before the death is run again, apart from what has not run, so the work stays linear.
            cut = suspects[len(suspects) // 2]
            halves = ([i for i in part if i >= cut and i not in outcomes], [i for i in part if i < cut])
            pending += [half for half in halves if half]
        left_out = Outcome(None, reason=f"{MOST_TIMEOUTS} cases before it timed out")
        return [outcomes.get(position, left_out) for position in range(len(request.items))]

    def close(self) -> None:
        self._closed = True
        self._discard_worker()
        for end in self._lifeline:
            end.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _submit(self, method: Callable[..., Returned], *args: Any, **kwargs: Any) -> Returned:
        if self._closed:
            raise InterruptedError("The lane is closed.")
        if self._pool is None:
            arguments = (self._setup, self._lifeline[0])
            self._pool = pebble.ProcessPool(1, initializer=worker.start, initargs=arguments, context=self._context)
        os.truncate(self._folder / "crumb", 0)
        try:
            return self._wait(self._pool.schedule(worker.call, args=[method, args, kwargs]))
        except pebble.ProcessExpired as death:
            self._log = (self._folder / "log").read_bytes()[-2000:].decode(errors="replace")
            _kill_group(death.pid)
            raise

    def _wait(self, future: "Future[Returned]") -> Returned:
        absences = 0
        while not wait([future], timeout=0.5).done:
            if self._closed:
                raise InterruptedError("The lane is closed.")
            # The pool does not notice a worker that exits with status 0.
            pid = worker.read_crumb(self._folder).pid
            absences += pid is not None and not _is_alive(pid)
            if absences > 4:
                self._discard_worker()
                raise pebble.ProcessExpired("", 0, pid)
        return future.result()

    def _discard_worker(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.stop()
            with contextlib.suppress(OSError, ValueError):
                _kill_group(int((self._folder / "pid").read_text()))
            pool.join()

    def _death(self, request: Request, position: int, phase: str, code: int) -> Outcome:
        timed_out = code == -signal.SIGALRM
        fate = f"did not finish within {self._setup.timeout:g} s" if timed_out else _fate(code)
        if phase == "reference":
            return Outcome(Status.INCONCLUSIVE, reason=f"the reference {_fate(code)}")
        if phase == "judge":
            return Outcome(Status.ERROR, reason=f"the judge {_fate(code)}")
        (case,) = self._bench.cases(replace(request, items=(request.items[position],)))
        status = Status.TIMEOUT if timed_out else Status.CRASH
        words = "" if timed_out else self._last_words(lines=1).replace("\n", " ")
        return failed(died(case, status, f"the process {fate}.{words}".rstrip(".")), case, status=status)

    def _last_words(self, lines: int = 10) -> str:
        said = [line for line in self._log.splitlines() if line.strip()][-lines:]
        return "\nIts last output:\n" + "\n".join(line[:200] for line in said) if said else ""


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _kill_group(pid: int | None) -> None:
    if pid:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _fate(code: int) -> str:
    if code == -signal.SIGALRM:
        return "ran out of time"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that it ran out of memory"
    return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
