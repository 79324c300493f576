"""The inside of a worker process. The fork server imports this module, so a fresh worker starts in milliseconds."""

import atexit
import contextlib
import errno
import faulthandler
import gc
import importlib
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from opparity._catalog import lookup
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Phase
from opparity._core.errors import UsageError, summary
from opparity._core.settings import Settings
from opparity._pipeline.context import Request, RunContext
from opparity._targets.eager import is_eager
from opparity._torch_private import compilers

_OUR_SECONDS = 120
"""The least time that the reference and the judge get, however tight the limit on the subject is."""
_LEAST_DISK = 2**20


@dataclass(frozen=True)
class Setup:
    settings: Settings
    imports: tuple[str, ...]
    timeout: float
    owner: str
    """The user's file that the process is for, if any. Its top-level code may change anything in the process."""


class _Watch:
    """Leaves a file that says what the process is doing, and sets an alarm that ends it if that takes too long."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup = setup
        self._progress = os.open(folder / "progress", os.O_WRONLY | os.O_CREAT)
        self._doing: tuple[Phase, list[int]] = ("judge", [])
        self.limit, self.compile_seconds = setup.timeout, 0.0
        self.compilations = 0
        self.tainted = False

    def __call__(self, phase: Phase, positions: Sequence[int]) -> None:
        self.tainted |= phase == "fatal"
        if self.tainted:
            # Corrupt memory kills the process wherever it is next used.
            phase, positions = "subject", positions or self._doing[1]
        if self._doing[0] != "judge" and self._setup.settings.device != "cpu":
            self._leave_if_poisoned()
        self._doing = phase, list(positions)
        self._write(poisoned="false")
        self.compilations += phase == "compile"
        if phase in ("reference", "judge"):
            allow(max(self._setup.timeout, _OUR_SECONDS))
        else:
            allow(self.limit * len(positions) + self.compile_seconds * (phase == "compile"))

    def _leave_if_poisoned(self) -> None:
        """After a device-side assert or an illegal access every later call fails, until the process is replaced."""
        try:
            torch.zeros(1).to(self._setup.settings.device).cpu()
        except Exception as error:
            print(summary(error), file=sys.stderr, flush=True)
            self._write(poisoned="true")
            os._exit(1)

    def _write(self, poisoned: str) -> None:
        os.pwrite(self._progress, f'["{self._doing[0]}", {self._doing[1]}, {poisoned}]\n'.encode(), 0)


_watch: _Watch


def serve(pickled: bytes, folder: Path, root: Path | None, connection: Connection) -> None:
    global _watch
    _settle(folder)
    setup, context, born = pickle.loads(pickled), None, _peak_bytes()
    _watch = _Watch(setup, folder)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            os._exit(0)
        os.truncate(folder / "log", 0)
        _watch.compilations = 0
        try:
            _watch("judge", [])
            context = context or RunContext(setup.settings, setup.imports, setup.timeout, root=root, allow=allow)
            method, args, kwargs = pickle.loads(message)
            answer = pickle.dumps(method(context, *args, **kwargs))
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else 1)
        except Exception as error:
            answer = pickle.dumps(_sendable(error))
        allow(0)
        compiles = context is not None and not is_eager(context.target)
        connection.send((_watch.compilations * compiles, _peak_bytes() - born, _watch.tainted))
        connection.send_bytes(answer)


def evaluate(context: RunContext, request: Request) -> list[Outcome]:
    _watch.limit = request.patience or context.timeout or 0
    _watch.compile_seconds = context.target.compile_seconds
    outcomes = context.evaluate(request, _watch)
    _watch("judge", [])
    # A compiler that cannot write its files raises, and that must not go on record as a finding.
    if any(outcome.failure for outcome in outcomes) and shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_DISK:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
    return outcomes


def allow(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)


def preload() -> None:
    """Everything that would otherwise be imported in the middle of a case, against its time limit."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    lookup.native()
    importlib.import_module("torch._dynamo")
    compilers.settle_inductor_folders()
    # A collection in a worker would otherwise visit, and so copy, every object of these modules.
    gc.freeze()
    # Triton reports its objects as leaks if they are still there at the end.
    atexit.register(gc.unfreeze)


def _settle(folder: Path) -> None:
    # Windows lacks this module, and loads this one for the Python API.
    import resource

    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    # A worker is killed rather than asked to leave, so its temporary files go where they are removed after it.
    (folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = str(folder / "tmp")
    if (folder / "cache").is_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.disable()
    logging.disable(logging.WARNING)
    # One thread whatever the number of workers: the order of a sum, and so a finding, can depend on it.
    torch.set_num_threads(1)
    # The default action ends the process even when it is stuck in C with the GIL held.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _sendable(error: Exception) -> Any:
    if type(error) in (UsageError, OSError):
        return error
    return RuntimeError(f"in a worker:\n{''.join(traceback.format_exception(error))}")


def _peak_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
