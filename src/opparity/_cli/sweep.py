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
from opparity._core.errors import UsageError
from opparity._core.measurements import Timing
from opparity._core.result import Result
from opparity._core.settings import is_file_name, target_file
from opparity._core.vocabulary import Status
from opparity._pipeline import kernelbench, timing
from opparity._pipeline.executors import SubprocessExecutor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.pipeline import Pipeline
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Graded, Live, Suite, by_name
from opparity._store.records import FAILED, Entry, Header, Sweep
from opparity._targets import registry
from opparity._workers import file_bundle
from opparity._workers.cluster import Cluster
from opparity._workers.process import LocalWorker, Worker

_DEVICE_BYTES_A_WORKER = 3 * 2**30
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
        stored = {_source_of(entry): entry.named for entry in self.asked.entries}
        limited = not self.asked.settings.huge
        sources = stored or _sources(self.asked)
        kind = Graded if len(sources) > 1 and all(source.solution for source in sources) else Live
        return [kind(replace(source, limited=limited), named) for source, named in sources.items()]

    def run(
        self, suites: Sequence[Suite], notes: Sequence[str] = (), goldens: Mapping[str, str] | None = None
    ) -> Result:
        """`goldens` are checksums by file. With them in its header, `check --resume` cannot take a run for its own."""
        asked, how, store = self.asked, self._how, self._how.store
        if asked.shard.index > max(len(suites), 1):
            raise UsageError(
                f"Shard {asked.shard} is empty: shards are split by operator, and there are {len(suites)}."
            )
        own = [str(found[0])] if (found := target_file(asked.settings.target)) else []
        files = files_of([suite.source for suite in suites], (*asked.imports, *own)) if store or how.scheduler else {}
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
            make, count = (
                (cluster.worker, cluster.slots) if cluster else (LocalWorker, default_jobs(self.asked.settings.device))
            )
            yield [stack.enter_context(contextlib.closing(make())) for _ in range(jobs or count)]

    def header(self, suites: Sequence[Suite], digests: dict[str, str]) -> Header:
        asked, named = self.asked, by_name(suites).items()
        entries = (
            Entry(name, s.source.op, s.source.file, s.source.symbol, s.named, s.source.solution) for name, s in named
        )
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


def _source_of(entry: Entry) -> Source:
    return Source(
        entry.op, entry.file, entry.symbol, solution=entry.solution, label=entry.name if entry.solution else None
    )


def _pairs(problems: Sequence[str], solutions: str) -> dict[Source, bool]:
    """KernelBench's problems with their solutions: two files, or two folders."""
    if len(problems) != 1:
        raise UsageError("--impl with a file or a folder alone needs exactly one KernelBench problem, or one folder.")
    posed, solved = (Path(name).expanduser().resolve() for name in (problems[0], solutions))
    if posed.is_dir() != solved.is_dir() and posed.exists() and solved.exists():
        raise UsageError(f"{problems[0]} and {solutions} must be two files or two folders.")
    if not (posed.is_dir() and solved.is_dir()):
        return {Source(file=options.existing_file(problems[0]), solution=options.existing_file(solutions)): True}
    pairs = kernelbench.pairs_in(posed, solved).items()
    return {Source(file=file, solution=other, label=file.relative_to(posed).as_posix()): True for file, other in pairs}


def _names_files(name: str) -> bool:
    return is_file_name(name) or Path(name).expanduser().is_dir()


def _sources(asked: Invocation) -> dict[Source, bool]:
    """Each with whether it was asked for by its name, and not by a glob, a family or the whole catalog."""
    if asked.impl is not None and _names_files(asked.impl) and any(map(_names_files, asked.subjects)):
        return _pairs(asked.subjects, asked.impl)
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
    files = [file for source in sources for file in (source.file, source.solution) if file]
    files += [Path(name) for name in imports if is_file_name(name)]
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


def default_jobs(device: str) -> int:
    """One for each core, or as many as an accelerator's memory holds, since each takes a context there."""
    # The CPU and most out-of-tree devices do not say how much they have.
    with contextlib.suppress(Exception):
        module = torch.get_device_module(device)
        total = (
            module.recommended_max_memory()
            if device.startswith("mps")
            else module.get_device_properties(device).total_memory
        )
        return max(1, min(usable_cores(), total // _DEVICE_BYTES_A_WORKER))
    return usable_cores()


def usable_cores() -> int:
    """Those that the process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, round(int(quota) / int(period))))
    return cores
