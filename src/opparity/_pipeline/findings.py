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

from opparity._cases.case import dtype_name, outline
from opparity._checks.outcome import Failure, Mismatch
from opparity._checks.reference import CallConvention, with_out
from opparity._core.known import DEATHS
from opparity._core.measurements import FailureDetails
from opparity._core.result import Finding
from opparity._core.settings import Settings
from opparity._core.vocabulary import Status
from opparity._explain.causes import Cause
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source
from opparity._repro import names, rendering, script
from opparity._repro.confirm import PASSED, confirm
from opparity._workers.file_bundle import under

_START_UP_SECONDS = 120
_LEAST_SECONDS = 2
"""No script imports torch in less."""
_SAMPLES_TRIED = 8
_AFTER = "the given call comes first"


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
            paths = (self._path / (f"{stem}-{number}.py" if number > 1 else f"{stem}.py") for number in range(1, 10**6))
            path = next(path for path in paths if not path.exists() and not path.with_suffix(".bin").exists())
            path.touch()
            return path


class Repro(NamedTuple):
    files: dict[str, bytes]
    """The script and its stored values, by suffix."""
    problem: str | None
    parameters: dict[int, str]
    """The names of the subject's positional arguments, which only an executor can read."""
    needs_example: bool = False
    """The script fails only because it makes the user's own call first."""
    runtime: str | None = None
    """The one that a model file runs in."""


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
    identity = finding_id(cause, source, settings)
    path = folder.claim(f"{re.sub(r'[^A-Za-z0-9_]+', '_', source.name)[:80]}-{identity}")
    seconds = _START_UP_SECONDS + (context.timeout or 600) + context.target.compile_seconds
    seconds = seconds if until is None else min(seconds, round(until - time.monotonic(), 1))
    trigger = str(cause.trigger)
    try:
        repro = executor.call(reproduce, source, failure, trigger, path.name, seconds)
        files, problem, parameters, follows, runtime = repro
        trigger += f"; {_AFTER}" if follows else ""
    except WorkerLost as error:
        problem, parameters, runtime = str(error).splitlines()[0], {}, None
        files = {".py": f"# Not confirmed: the script could not be written. {problem}\n".encode()}
    except BaseException:
        path.unlink()
        raise
    for suffix, contents in files.items():
        path.with_suffix(suffix).write_bytes(contents)
    shown = names.names_for(failure.ran, parameters)
    return Finding(
        id=identity,
        op=source.name,
        target=runtime or settings.target,
        device=settings.device,
        dtype=dtype_name(failure.ran.dtype),
        check=mismatch.check,
        status=Status(mismatch.symptom) if mismatch.symptom in DEATHS else Status.FAIL,
        severity=cause.severity,
        message=_message(mismatch, shown),
        trigger=names.renamed(trigger, shown),
        repro=path,
        repro_confirmed=problem is None,
        call=rendering.summary(failure.ran, shown),
        cases=len(cause.members),
        diagnosis=cause.diagnosis,
        _evidence=_details(cause, parameters),
    )


def finding_id(cause: Cause, source: Source, settings: Settings) -> str:
    """A function that is passed in has a part in it, unless its name says all that there is to say."""
    parts = [source.name, settings.target, settings.device, cause.key]
    live, op = source.live, source.entry if source.live else None
    declared = op is not None and live is not None and live.function in (op.function, op.impl)
    if live and not declared and (fingerprint := names.fingerprint(live.function)) != source.name:
        parts.append(fingerprint)
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()[:8]


def _message(mismatch: Mismatch, shown: dict[str, str]) -> str:
    """One that quotes an exception or a dying process is in others' words, which stay as they are."""
    quotes = mismatch.raises or mismatch.symptom in DEATHS
    return mismatch.message if quotes else names.renamed(mismatch.message, shown)


def _details(cause: Cause, parameters: dict[int, str]) -> FailureDetails:
    """From the failure with the most to plot, among those that the trigger explains."""

    def points(failure: Failure) -> int:
        return len(failure.mismatch.sample.points) if failure.mismatch.sample else 0

    smallest = cause.failure
    fuller = [f for f in cause.members if f.mismatch.kind == smallest.mismatch.kind and points(f) > points(smallest)]
    candidates = sorted(fuller, key=points, reverse=True)[:_SAMPLES_TRIED] if points(smallest) else []
    best = next((f for f in candidates if f.case.op == smallest.case.op and cause.trigger.covers(f.case)), smallest)
    call = rendering.summary(best.ran, names.names_for(best.ran, parameters))
    return FailureDetails(smallest.mismatch.symptom, best.mismatch.sample, call)


def reproduce(context: RunContext, source: Source, failure: Failure, trigger: str, name: str, seconds: float) -> Repro:
    """Writes and runs the script on an executor, which has the device but may not have the run folder."""
    file, symbol = (source.solution, "ModelNew") if source.solution else (source.file, source.symbol)
    subject = context.subject(source)
    origin = script.Origin(under(context.root, file), symbol) if file and not subject.binding else None
    runtime = subject.binding.file.runtime if subject.binding else None
    settings = context.settings if source.seed is None else replace(context.settings, seed=source.seed)
    if failure.ran.form == "out" and "out" not in failure.ran.kwargs:
        # The process died before it could report the tensors that it had made for `out=`.
        failure = replace(failure, ran=with_out(subject, failure.ran, CallConvention()) or failure.ran)
    parameters = names.parameters_of(subject, failure.ran)
    shown = names.names_for(failure.ran, parameters)
    where = f"{source.name} on {runtime or settings.target} ({settings.device}, torch {torch.__version__})"
    heading = "\n".join([where, _message(failure.mismatch, shown), names.renamed(trigger, shown)])
    script_context = script.Context(context.target, settings, context.imports, context.timeout, shown)
    with tempfile.TemporaryDirectory(prefix="opparity-repro-") as scratch:
        path = Path(scratch, name)
        complete = script.write(path, heading, failure, subject, origin, script_context)
        files = {file.suffix: file.read_bytes() for file in Path(scratch).iterdir()}
        problem: str | None = "it was not run, because the time limit was reached" if complete else "it has a gap"
        if complete and seconds >= _LEAST_SECONDS:
            context.allow(seconds + _START_UP_SECONDS)
            problem = confirm(path, failure.mismatch, seconds, getattr(context.target, "python", None))
    if problem == PASSED and (example := failure.ran.example) and not failure.ran.history:
        # A function may keep something from its first call, which was long ago in this process.
        ran = replace(failure.ran, history=(replace(example, example=example),))
        if outline(ran, False) == outline(ran.origin, False):
            again = reproduce(context, source, replace(failure, ran=ran), f"{trigger}; {_AFTER}", name, seconds)
            if again.problem is None:
                return again._replace(needs_example=True)
    if context.root:
        files[".py"] = files[".py"].replace(os.fsencode(context.root), b"")
    if complete and problem:
        files[".py"] = f"# Not confirmed: when this script was run by itself, {problem!r}\n".encode() + files[".py"]
    return Repro(files, problem, parameters, runtime=runtime)
