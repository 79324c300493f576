"""Runs what `opparity check` was asked for: here or on a cluster, and with or without a run folder."""

import contextlib
import os
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from opparity._catalog import lookup
from opparity._cli import options
from opparity._cli.request import Request
from opparity._core import events
from opparity._core.config.loading import is_file_name
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._pipeline import plan, schedule
from opparity._pipeline.context import RunContext
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.isolation import SubprocessExecutor
from opparity._pipeline.run_log import RunState
from opparity._pipeline.sources import Source, unique_names
from opparity._store.folder import RunFolder
from opparity._store.records import Entry, Header, Sweep
from opparity._workers import file_bundle
from opparity._workers.cluster import Cluster
from opparity._workers.process import LocalWorker

_PACKAGES = ("opparity", "torch", "numpy", "scipy")
_PACKAGES_OF_TARGETS = {
    "onnxruntime": ("onnxruntime", "onnxscript"),
    "openvino": ("openvino",),
    "executorch": ("executorch",),
}


@dataclass(frozen=True)
class ExecutionOptions:
    """How the work is done, which has no bearing on its results."""

    jobs: int | None
    scheduler: str | None
    store: RunFolder | None
    began: float


def run(request: Request, means: ExecutionOptions, emit: events.Subscriber) -> Result:
    plan.dtypes_named(request.settings.dtypes or ())
    context = RunContext(request.settings, request.imports, request.timeout, elsewhere=means.scheduler is not None)
    sources = sources_of(request)
    if request.shard.index > len(sources):
        raise UsageError(f"Shard {request.shard} is empty: shards are split by operator, and there are {len(sources)}.")
    files = files_of(sources, request.imports) if means.store or means.scheduler else {}
    if means.store:
        means.store.begin(header_of(request, sources, files, context))
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(means.scheduler, files))) if means.scheduler else None
        executors = [
            stack.enter_context(
                contextlib.closing(SubprocessExecutor(context, cluster.worker if cluster else LocalWorker))
            )
            for _ in range(means.jobs or (cluster.slots if cluster else usable_cores()))
        ]
        began = means.began
        if request.time is not None:
            # Loading PyTorch counts against the limit, but never takes more than half of it.
            executors[-1].call(RunContext.ready)
            began = max(began, time.monotonic() - request.time / 2)
        repros = ReproFolder(means.store.repros if means.store else None)
        notes = means.store.earlier.notes if means.store and means.store.earlier else ()
        shared = RunState(context, repros, emit, request.time, began, means.store, request.shard, notes)
        return schedule.run(sources, shared, executors, threaded=True)


def sources_of(request: Request) -> list[Source]:
    """Those of all shards."""
    sources = [Source(entry.op, entry.file, entry.symbol) for entry in request.entries] or _sources(request)
    return [replace(source, limited=not request.settings.huge) for source in sources]


def _sources(request: Request) -> list[Source]:
    sources: list[Source] = []
    for name in request.subjects or ["*"]:
        if is_file_name(name) or os.sep in name:
            sources.append(Source(file=options.existing_file(name)))
        else:
            sources += [Source(entry.name) for entry in lookup.select(name)]
    sources = list(dict.fromkeys(sources))
    if request.impl is None:
        return sources
    file, _, symbol = request.impl.rpartition(":")
    if not (file and symbol):
        raise UsageError(f"--impl takes FILE.py:NAME, not {request.impl!r}.")
    if len(sources) != 1 or sources[0].op is None:
        raise UsageError("--impl needs exactly one operator, the one that it implements.")
    return [Source(sources[0].op, options.existing_file(file), symbol)]


def files_of(sources: Sequence[Source], imports: Sequence[str]) -> dict[Path, bytes]:
    files = [source.file for source in sources if source.file] + [Path(name) for name in imports if is_file_name(name)]
    try:
        return file_bundle.pack(files, [name for name in imports if not is_file_name(name)])
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None


def header_of(request: Request, sources: Sequence[Source], files: dict[Path, bytes], context: RunContext) -> Header:
    settings = replace(request.settings, origin="")
    entries = (Entry(name, s.op, s.file, s.symbol) for name, s in zip(unique_names(sources), sources, strict=True))
    versions = {"python": platform.python_version()}
    for name in (*_PACKAGES, *_PACKAGES_OF_TARGETS.get(settings.target.lower().partition(":")[0], ())):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Header(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        shard=request.shard,
        versions=versions,
        hardware=_hardware(settings.device),
        notes=tuple(filter(None, [*context.runner.notes, request.settings.origin])),
        sweep=Sweep(
            tuple(entries), settings, request.imports, request.timeout, request.time, file_bundle.digests(files)
        ),
    )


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
