"""Turns a cause into a finding, with a repro that has been run."""

import hashlib
import re
import tempfile
import threading
from pathlib import Path

import torch

from opparity._cases.case import dtype_name
from opparity._core.result import Finding
from opparity._core.vocabulary import Status
from opparity._engine.bench import Bench
from opparity._engine.lanes import Lane
from opparity._engine.sources import Source
from opparity._explain.causes import Cause
from opparity._repro import rendering
from opparity._repro.confirm import confirm

_START_UP_SECONDS = 120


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


def finding_for(cause: Cause, source: Source, bench: Bench, lane: Lane, folder: ReproFolder) -> Finding:
    settings, failure, mismatch = bench.settings, cause.failure, cause.failure.mismatch
    identity = hashlib.sha256(repr((source.name, settings.target, settings.device, cause.key)).encode()).hexdigest()[:8]
    path = folder.claim(f"{re.sub(r'[^A-Za-z0-9_]+', '_', source.name)[:80]}-{identity}")
    where = f"{source.name} on {settings.target} ({settings.device}, torch {torch.__version__})"
    heading = f"{where}\n{mismatch.message}\n{cause.trigger}"
    problem: str | None = "it has a gap"
    if lane.call(Bench.write_repro, source, failure, heading, path):
        problem = confirm(path, mismatch, _START_UP_SECONDS + (bench.timeout or 600) + bench.target.compile_seconds)
        if problem:
            warning = f"# Not confirmed: when this script was run by itself, {problem!r}\n"
            path.write_text(warning + path.read_text(encoding="utf-8"), encoding="utf-8")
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
    )
