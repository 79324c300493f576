"""Turns a cause into a finding, with a repro that has been run."""

import hashlib
import os
import re
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from opparity._cases.case import dtype_name
from opparity._checks.outcome import Failure
from opparity._checks.reference import CallConvention, with_out
from opparity._core.measurements import Evidence
from opparity._core.result import Finding
from opparity._core.vocabulary import Status
from opparity._explain.causes import Cause
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source
from opparity._repro import rendering, script
from opparity._repro.confirm import confirm
from opparity._workers.file_bundle import under

_START_UP_SECONDS = 120
_LEAST_SECONDS = 2
"""No script imports torch in less."""
_SAMPLES_TRIED = 8


class ReproFolder:
    """Made on first use, so that a run without findings leaves nothing behind."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._lock = threading.Lock()

    def claim(self, stem: str) -> Path:
        """A new file. An existing one is never overwritten."""
        with self._lock:
            self._path = (self._path or Path(tempfile.mkdtemp(prefix="opparity-"))).resolve()
            self._path.mkdir(parents=True, exist_ok=True)
            paths = (self._path / f"{stem}{f'-{number}' * (number > 1)}.py" for number in range(1, 10**6))
            path = next(path for path in paths if not path.exists() and not path.with_suffix(".bin").exists())
            path.touch()
            return path


class Repro(NamedTuple):
    files: dict[str, bytes]
    """The script and its stored values, by suffix."""
    problem: str | None


def finding_for(
    cause: Cause,
    source: Source,
    context: RunContext,
    executor: Executor,
    folder: ReproFolder,
    until: float | None = None,
) -> Finding:
    """A repro that cannot be run by `until` is left unconfirmed."""
    settings, failure, mismatch = context.settings, cause.failure, cause.failure.mismatch
    identity = hashlib.sha256(repr((source.name, settings.target, settings.device, cause.key)).encode()).hexdigest()[:8]
    path = folder.claim(f"{re.sub(r'[^A-Za-z0-9_]+', '_', source.name)[:80]}-{identity}")
    where = f"{source.name} on {settings.target} ({settings.device}, torch {torch.__version__})"
    seconds = _START_UP_SECONDS + (context.timeout or 600) + context.target.compile_seconds
    seconds = seconds if until is None else min(seconds, round(until - time.monotonic(), 1))
    try:
        heading = f"{where}\n{mismatch.message}\n{cause.trigger}"
        files, problem = executor.call(reproduce, source, failure, heading, path.name, seconds)
    except WorkerLost as error:
        problem = str(error).splitlines()[0]
        files = {".py": f"# Not confirmed: the script could not be written. {problem}\n".encode()}
    except BaseException:
        path.unlink()
        raise
    for suffix, contents in files.items():
        path.with_suffix(suffix).write_bytes(contents)
    return Finding(
        id=identity,
        op=source.name,
        target=settings.target,
        device=settings.device,
        dtype=dtype_name(failure.ran.dtype),
        check=mismatch.check,
        status=Status(mismatch.symptom) if mismatch.symptom in ("crash", "timeout") else Status.FAIL,
        severity=cause.severity,
        message=mismatch.message,
        trigger=str(cause.trigger),
        repro=path,
        repro_confirmed=problem is None,
        call=rendering.summary(failure.ran),
        cases=len(cause.members),
        _evidence=_evidence_of(cause),
    )


def _evidence_of(cause: Cause) -> Evidence:
    """From the failure with the most to plot, among those that the trigger explains."""

    def points(failure: Failure) -> int:
        return len(failure.mismatch.sample.points) if failure.mismatch.sample else 0

    smallest = cause.failure
    fuller = [f for f in cause.members if f.mismatch.kind == smallest.mismatch.kind and points(f) > points(smallest)]
    candidates = sorted(fuller, key=points, reverse=True)[:_SAMPLES_TRIED] if points(smallest) else []
    best = next((f for f in candidates if f.case.op == smallest.case.op and cause.trigger.covers(f.case)), smallest)
    return Evidence(smallest.mismatch.symptom, best.mismatch.sample, rendering.summary(best.ran))


def reproduce(context: RunContext, source: Source, failure: Failure, heading: str, name: str, seconds: float) -> Repro:
    """Writes and runs the script on an executor, which has the device but may not have the run folder."""
    origin = script.Origin(under(context.root, source.file), source.symbol) if source.file else None
    if failure.ran.form == "out" and "out" not in failure.ran.kwargs:
        # The process died before it could report the tensors that it had made for `out=`.
        failure = replace(failure, ran=with_out(context.subject(source), failure.ran, CallConvention()) or failure.ran)
    script_context = script.Context(context.target, context.settings, context.imports, context.timeout)
    with tempfile.TemporaryDirectory(prefix="opparity-repro-") as scratch:
        path = Path(scratch, name)
        complete = script.write(path, heading, failure, context.subject(source), origin, script_context)
        files = {file.suffix: file.read_bytes() for file in Path(scratch).iterdir()}
        problem: str | None = "it was not run, because the time limit was reached" if complete else "it has a gap"
        if complete and seconds >= _LEAST_SECONDS:
            context.allow(seconds + _START_UP_SECONDS)
            problem = confirm(path, failure.mismatch, seconds)
    if context.root:
        files[".py"] = files[".py"].replace(os.fsencode(context.root), b"")
    if complete and problem:
        files[".py"] = f"# Not confirmed: when this script was run by itself, {problem!r}\n".encode() + files[".py"]
    return Repro(files, problem)
