"""Sets the pipeline up for a command: its suites, its workers and its run folder. Importing this imports torch."""

import contextlib
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch
from msgspec import structs

from opparity._catalog import lookup
from opparity._cli import options
from opparity._cli.running import ExecutionOptions, Invocation
from opparity._core import events
from opparity._core.config.loading import is_file_name
from opparity._core.errors import UsageError
from opparity._core.measurements import Timing
from opparity._core.result import Result
from opparity._core.vocabulary import Status
from opparity._pipeline import timing
from opparity._pipeline.executors import SubprocessExecutor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live, Suite, by_name
from opparity._store.records import FAILED, Entry, Header, Sweep
from opparity._targets import registry
from opparity._workers import file_bundle
from opparity._workers.cluster import Cluster
from opparity._workers.process import LocalWorker, Worker

_PACKAGES = ("opparity", "torch", "numpy", "scipy")
_GRAVEST_FIRST = (*FAILED, Status.KNOWN, Status.ERROR, Status.PASS, Status.UNSUPPORTED)
"""Beside its time, a subject's verdict is the first of these that any of its cases had."""


class Command:
    """One command's run. Making it loads the imports, so operators can be looked up afterwards."""

    def __init__(
        self, asked: Invocation, how: ExecutionOptions, emit: events.Subscriber, repros: Path | None = None
    ) -> None:
        self.asked, self._how = asked, how
        self.pipeline = Pipeline(
            asked.settings,
            asked.imports,
            asked.timeout,
            repros=ReproFolder(how.store.repros if how.store else repros),
            emit=emit,
            store=how.store,
            elsewhere=how.scheduler is not None,
        )

    def suites(self) -> list[Live]:
        """For the subjects that were asked for, in all shards."""
        stored = {Source(entry.op, entry.file, entry.symbol): entry.named for entry in self.asked.entries}
        limited = not self.asked.settings.huge
        return [Live(replace(s, limited=limited), named) for s, named in (stored or _sources(self.asked)).items()]

    def run(
        self, suites: Sequence[Suite], notes: Sequence[str] = (), goldens: Mapping[str, str] | None = None
    ) -> Result:
        """`goldens` are checksums by file. With them in its header, `check --resume` cannot take a run for its own."""
        asked, how, store = self.asked, self._how, self._how.store
        if asked.shard.index > max(len(suites), 1):
            raise UsageError(
                f"Shard {asked.shard} is empty: shards are split by operator, and there are {len(suites)}."
            )
        files = files_of([suite.source for suite in suites], asked.imports) if store or how.scheduler else {}
        if store:
            header = self.header(suites, file_bundle.digests(files) | dict(goldens or {}))
            store.begin(structs.replace(header, notes=(*notes, *header.notes)))
            notes = store.earlier.notes if store.earlier else notes
        with self.workers(files) as workers:
            return self.pipeline.run(suites, workers, limit=asked.time, began=how.began, shard=asked.shard, notes=notes)

    @contextlib.contextmanager
    def workers(self, files: dict[Path, bytes]) -> Iterator[list[Worker]]:
        """On a cluster they are sent the `files`. A worker's process starts when it is first needed."""
        with contextlib.ExitStack() as stack:
            address, jobs = self._how.scheduler, self._how.jobs
            cluster = stack.enter_context(contextlib.closing(Cluster(address, files))) if address else None
            make, count = (cluster.worker, cluster.slots) if cluster else (LocalWorker, usable_cores())
            yield [stack.enter_context(contextlib.closing(make())) for _ in range(jobs or count)]

    def header(self, suites: Sequence[Suite], digests: dict[str, str]) -> Header:
        asked, named = self.asked, by_name(suites).items()
        entries = (Entry(name, s.source.op, s.source.file, s.source.symbol, s.named) for name, s in named)
        versions = {"python": platform.python_version()}
        for name in (*_PACKAGES, *registry.packages_of(asked.settings.target)):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        settings = replace(asked.settings, origin="")
        return Header(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            shard=asked.shard,
            versions=versions,
            hardware=_hardware(settings.device),
            notes=tuple(filter(None, [*self.pipeline.context.runner.notes, asked.settings.origin])),
            sweep=Sweep(tuple(entries), settings, asked.imports, asked.timeout, asked.time, digests),
        )

    def timed(self, suites: Sequence[Suite], result: Result) -> tuple[Result, list[Timing]]:
        """Times each subject after the run, one at a time, so that no worker competes with the clock."""
        timings = []
        with contextlib.closing(LocalWorker()) as worker:
            for name, suite in by_name(suites).items():
                if tally := self.pipeline.totals.tallies.get(name):
                    status = next((status for status in _GRAVEST_FIRST if tally.counts[status]), Status.INCONCLUSIVE)
                    executor = SubprocessExecutor(self.pipeline.context, worker, suite.source)
                    timings.append(timing.measure(name, suite.source, status, executor))
        late = [
            f"{t.op} is wrong on the call made for timing, {t.call}: {t.note}"
            for t in timings
            if t.call and t.status in FAILED
        ]
        return replace(result, status=Status.FAIL, notes=(*result.notes, *late), _gaps=()) if late else result, timings


def _sources(asked: Invocation) -> dict[Source, bool]:
    """Each with whether it was asked for by its name, and not by a glob, a family or the whole catalog."""
    sources: dict[Source, bool] = {}
    for name in asked.subjects or ["*"]:
        if is_file_name(name) or os.sep in name:
            sources[Source(file=options.existing_file(name))] = True
            continue
        for source in (Source(entry.name) for entry in lookup.select(name)):
            sources[source] = sources.get(source) or not set(name) & set("@*?[")
    if asked.impl is None:
        return sources
    file, _, symbol = asked.impl.rpartition(":")
    if not (file and symbol):
        raise UsageError(f"--impl takes FILE.py:NAME, not {asked.impl!r}.")
    if len(sources) != 1 or (op := next(iter(sources)).op) is None:
        raise UsageError("--impl needs exactly one operator, the one that it implements.")
    return {Source(op, options.existing_file(file), symbol): True}


def files_of(sources: Sequence[Source], imports: Sequence[str]) -> dict[Path, bytes]:
    files = [source.file for source in sources if source.file] + [Path(name) for name in imports if is_file_name(name)]
    try:
        return file_bundle.pack(files, [name for name in imports if not is_file_name(name)])
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _hardware(device: str) -> dict[str, str | int]:
    hardware: dict[str, str | int] = {"system": platform.platform(), "cores": usable_cores(), "cpu": platform.machine()}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        hardware["cpu"] = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    hardware["vectors"] = torch.backends.cpu.get_cpu_capability()
    # The CPU and out-of-tree devices have no name, and a cluster's coordinator may not have the device.
    with contextlib.suppress(Exception):
        hardware["device"] = str(torch.get_device_module(device).get_device_name(device))
    return hardware


def usable_cores() -> int:
    """Those that the process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, round(int(quota) / int(period))))
    return cores
