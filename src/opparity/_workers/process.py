"""A worker process from the outside. Requests and answers are opaque here, so this loads without torch."""

import atexit
import contextlib
import gc
import importlib
import json
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from opparity._core.errors import UsageError

_START_METHOD, _PRELOAD = "OPPARITY_START_METHOD", "opparity._pipeline.preload"
MOST_GRAPHS = 250
MOST_GROWTH = 1536 * 2**20
"""Compilers never unload what they have built, so a worker is replaced after this many graphs or bytes."""

# Starting a process polls the others, and only one reader gets an exit status from the fork server.
_REAPING = threading.Lock()


@dataclass(frozen=True)
class Message:
    setup: bytes
    """A process serves one set-up, so a message with another gets a fresh process."""
    payload: bytes
    scope: str = ""
    """A worn worker is replaced only between scopes, so that its age cannot change a result."""
    seconds: float | None = None
    """When these are up the worker is killed."""


@dataclass(frozen=True)
class Death:
    code: int
    phase: str
    positions: list[int]
    """The cases that it was working on."""
    output: str
    poisoned: bool
    """It left of its own accord, because its device no longer worked."""
    stalled: float | None = None
    """If it was killed because the message's time was up, how long it had been in this phase."""


Answer = bytes | Death


class Worker(Protocol):
    def ask(self, message: Message) -> Answer: ...

    def close(self) -> None:
        """May be called while another thread is in `ask`, which then raises InterruptedError."""


def start_method() -> str:
    """Metal aborts in a forked child, so macOS spawns its workers, each of which then imports torch itself."""
    method = os.environ.get(_START_METHOD, "").strip().lower() or ("spawn" if sys.platform == "darwin" else "fork")
    if method not in ("fork", "spawn"):
        raise UsageError(f"{_START_METHOD} must be fork or spawn, not {method!r}.")
    return "forkserver" if method == "fork" else method


def start_server() -> None:
    """Starts the process that workers are forked from. Call it before importing torch, so that both do at once."""
    _start_quiet_tracker()
    if start_method() == "forkserver":
        multiprocessing.get_context("forkserver").set_forkserver_preload([_PRELOAD])
        multiprocessing.forkserver.ensure_running()


def start_server_for_command() -> None:
    """In a process that is ours alone. Collections over torch's modules would slow both its start and its exit."""
    start_server()
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    # Triton would report its objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def _start_quiet_tracker() -> None:
    """Workers are killed and not asked to leave, so the locks that a compiler made are the tracker's to remove."""
    before = os.environ.get("PYTHONWARNINGS")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    try:
        multiprocessing.resource_tracker.ensure_running()
    finally:
        del os.environ["PYTHONWARNINGS"]
        os.environ.update({} if before is None else {"PYTHONWARNINGS": before})


class LocalWorker:
    def __init__(self, root: Path | None = None) -> None:
        """`root` holds copies of the user's files, when the originals are on another machine."""
        self._setup, self._root = b"", root
        self._folder = Path(tempfile.mkdtemp(prefix="opparity-worker-"))
        self._context: Any = multiprocessing.get_context(start_method())
        self._lifeline = self._context.Pipe(duplex=False)
        self._running: tuple[BaseProcess, Connection] | None = None
        self._closed = False
        self._scope, self._graphs, self._growth = "", 0, 0

    def ask(self, message: Message) -> Answer:
        worn = self._graphs >= MOST_GRAPHS or self._growth >= MOST_GROWTH
        if message.setup != self._setup or (worn and message.scope != self._scope):
            self._retire()
        self._setup, self._scope = message.setup, message.scope
        try:
            return self._exchange(message)
        except BaseException:
            # It may be in the middle of an answer, which the next message would take for its own.
            self._stop()
            raise

    def _exchange(self, message: Message) -> Answer:
        process, connection = self._running or self._start()
        (self._folder / "progress").write_bytes(b"")
        with contextlib.suppress(EOFError, OSError):
            connection.send_bytes(message.payload)
            ready = wait([connection, process.sentinel], message.seconds)
            if not ready:
                stalled = time.time() - (self._folder / "progress").stat().st_mtime
                return replace(self._death(self._stop()), stalled=stalled)
            if connection in ready:
                graphs, self._growth, tainted = connection.recv()
                self._graphs += graphs
                answer = connection.recv_bytes()
                if tainted:
                    self._stop()
                return answer
        # It closes its end an instant before it has an exit status of its own.
        wait([process.sentinel], 5)
        return self._death(self._stop())

    def close(self) -> None:
        running, self._closed = None if self._closed else self._running, True
        if running:
            kill_family(running[0].pid)
        self._lifeline[1].close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> tuple[BaseProcess, Connection]:
        self._refuse_if_closed()
        ours, theirs = self._context.Pipe()
        arguments = (self._setup, self._folder, self._root, theirs, self._lifeline[0])
        process = self._context.Process(target=_serve, args=arguments)
        with theirs, _REAPING:
            process.start()
        self._running = process, ours
        return self._running

    def _stop(self) -> int:
        if self._running is None:
            return 0
        (process, connection), self._running, self._growth = self._running, None, 0
        kill_family(process.pid)
        with connection, _REAPING:
            process.kill()
            process.join()
            code = process.exitcode or 0
            process.close()
        shutil.rmtree(self._folder / "tmp", ignore_errors=True)
        return code

    def _retire(self) -> None:
        """Workers after the first 250 graphs get a disk cache of their own, so a long sweep cannot fill the disk."""
        self._stop()
        if self._graphs >= MOST_GRAPHS:
            shutil.rmtree(self._folder / "cache", ignore_errors=True)
            (self._folder / "cache").mkdir()
            self._graphs = 0

    def _death(self, code: int) -> Death:
        self._refuse_if_closed()
        phase, positions, poisoned, output = "judge", [], False, ""
        with contextlib.suppress(OSError, ValueError):
            with (self._folder / "log").open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                output = log.read().decode(errors="replace")
            phase, positions, poisoned = json.loads((self._folder / "progress").read_bytes().partition(b"\n")[0])
        return Death(code, phase, positions, output, poisoned)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise InterruptedError("The worker is closed.")


def kill_family(leader: int | None) -> None:
    """The worker's process group, and those of its children, such as a repro's. The caller itself is spared."""
    if leader is None:
        return
    relatives = dict(_relatives())
    members = {pid for pid, (_, group) in relatives.items() if group == leader}
    groups = {leader, *(pid for pid, (parent, group) in relatives.items() if parent in members and group == pid)}
    for group in groups - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    for pid in members - {os.getpid()} if os.getpgrp() == leader else ():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def _relatives() -> Iterator[tuple[int, tuple[int, int]]]:
    """Each process with its parent and its group, on systems that list them."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield int(folder.name), (int(parent), int(group))


def _serve(setup: bytes, folder: Path, root: Path | None, connection: Connection, lifeline: Connection) -> None:
    # A group and not a session, which Linux would schedule apart from the user's `nice`.
    os.setpgid(0, 0)
    if os.fork() == 0:
        connection.close()
        _guard(lifeline, folder)
    # By name, since this package loads without torch.
    importlib.import_module(_PRELOAD)
    importlib.import_module("opparity._pipeline.worker").serve(setup, folder, root, connection)


def _guard(lifeline: Connection, folder: Path) -> None:
    """Cleans up when the coordinator is gone. A thread could not, while a kernel hangs with the GIL held."""
    try:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        kill_family(os.getpgrp())
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)
