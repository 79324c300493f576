"""The inside of a worker process. The fork server imports this module, so a fresh worker starts in milliseconds."""

import contextlib
import faulthandler
import importlib
import json
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opparity._catalog import lookup
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Phase
from opparity._core.settings import Settings
from opparity._engine.bench import Bench, Request

_OUR_SECONDS = 120
"""The least time that the reference and the judge get, however tight the limit on the subject is."""


@dataclass(frozen=True)
class Setup:
    settings: Settings
    imports: tuple[str, ...]
    timeout: float
    folder: Path
    """Holds the worker's output, and the crumb that says what it was doing when it died."""


class Crumb(NamedTuple):
    phase: Phase
    positions: list[int]
    pid: int | None


_setup: Setup
_bench: Bench | None = None
_crumb: int


def start(setup: Setup, lifeline: Connection) -> None:
    global _setup, _crumb
    _setup = setup
    # A group of its own, so that compilers and ranks that it started can be killed with it.
    os.setsid()
    (setup.folder / "pid").write_text(str(os.getpid()))
    threading.Thread(target=_die_with_coordinator, args=(lifeline,), daemon=True).start()
    _crumb = os.open(setup.folder / "crumb", os.O_WRONLY | os.O_CREAT)
    log = os.open(setup.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.disable()
    logging.disable(logging.WARNING)
    # One thread whatever the number of workers: the order of a sum, and so a finding, can depend on it.
    torch.set_num_threads(1)
    # The default action ends the process even when it is stuck in C with the GIL held.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def call(method: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    os.truncate(_setup.folder / "log", 0)
    _watch("judge", [])
    try:
        return method(_own_bench(), *args, **kwargs)
    except SystemExit as request:
        os._exit(request.code if isinstance(request.code, int) and request.code else 1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def evaluate(bench: Bench, request: Request) -> list[Outcome]:
    return bench.evaluate(request, _watch)


def read_crumb(folder: Path) -> Crumb:
    try:
        return Crumb(*json.loads((folder / "crumb").read_bytes().partition(b"\n")[0]))
    except (OSError, ValueError):
        return Crumb("judge", [], None)


def _own_bench() -> Bench:
    global _bench
    if _bench is None:
        _bench = Bench(_setup.settings, _setup.imports, _setup.timeout)
    return _bench


def _watch(phase: Phase, positions: Sequence[int]) -> None:
    os.pwrite(_crumb, f'["{phase}", {list(positions)}, {os.getpid()}]\n'.encode(), 0)
    if phase in ("reference", "judge") or _bench is None:
        seconds = max(_setup.timeout, _OUR_SECONDS)
    else:
        seconds = _setup.timeout * len(positions) + _bench.target.compile_seconds * (phase == "compile")
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _die_with_coordinator(lifeline: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv()
    os.killpg(0, signal.SIGKILL)


def preload() -> None:
    """Everything that would otherwise be imported in the middle of a case, against its time limit."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    lookup.native()
    importlib.import_module("torch._dynamo")
