"""Ranks that stay up between cases, and are replaced together after anything that leaves them out of step."""

import contextlib
import io
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from opparity._core.errors import summary
from opparity._targets.base import Died, Unsupported
from opparity._targets.dtensor import rank
from opparity._targets.dtensor.rank import Raised, Setup

LOADED_FROM_A_FILE = "opparity_subject_"
"""How the names of the user's files start in `sys.modules`."""
_START_SECONDS = 120
_GRACE_SECONDS = 0.3
"""After one rank has raised, the others either do so at once or are waiting for it in a collective."""
_MEETING_SECONDS = 2
_FRESH_RANK = """import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:] = connection.recv()
from opparity._targets.dtensor.rank import serve
serve(connection, connection.recv())
"""


class RankError(Exception):
    def __init__(self, raised: Raised, ranks: Sequence[int] = ()) -> None:
        """`ranks` is empty when all of them raised."""
        super().__init__(raised.message)
        self.raised, self.ranks = raised, ranks


class Pool:
    def __init__(self, shape: tuple[int, ...], device: str, fork: bool) -> None:
        self._shape, self._device, self._fork = shape, device, fork
        self._heirlooms: dict[int, Any] = {}
        self._ranks: _Ranks | None = None

    def ask(self, method: Callable[..., Any], args: Sequence[Any], seconds: float, awkward: Sequence[Any] = ()) -> Any:
        """Each rank's answer. If the request cannot be sent, new ranks inherit the first of `awkward` that helps."""
        problem = ""
        for attempt in range(len(awkward) + 1):
            if attempt:
                self.close()
                self._heirlooms |= {id(awkward[attempt - 1]): awkward[attempt - 1]} if self._fork else {}
            ranks = self._started()
            try:
                request = _Pickler.dumps((method, args, seconds), self._heirlooms)
            except Exception as error:
                problem = summary(error, 100)
                continue
            try:
                return ranks.ask(request, seconds)
            except RankError as error:
                if not error.raised.while_loading:
                    raise
                problem = f"{error.raised.kind}: {error.raised.message[:100]}"
        raise Unsupported(f"it cannot be sent to the ranks ({problem})")

    def settle(self) -> None:
        """Replace the ranks unless they can all meet. What one call left in flight would otherwise fail the next."""
        if self._ranks is not None and self._ranks.stop.alive:
            try:
                self.ask(rank.Rank.meet, (), _MEETING_SECONDS)
            except (Died, RankError):
                self.close()

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.stop()

    def _started(self) -> "_Ranks":
        if self._ranks is None or not self._ranks.stop.alive:
            if self._fork:
                # By reference, custom operators and autograd Functions of the user's script keep working.
                own = vars(sys.modules["__main__"]).values()
                self._heirlooms |= {id(v): v for v in own if _is_worth_inheriting(v)}
            self._ranks = _Ranks(self._shape, self._device, self._heirlooms if self._fork else None)
        return self._ranks


class _Ranks:
    def __init__(self, shape: tuple[int, ...], device: str, heirlooms: dict[int, Any] | None) -> None:
        """Forked if there are `heirlooms`, and otherwise fresh interpreters."""
        self._folder = Path(tempfile.mkdtemp(prefix="opparity-ranks-"))
        self._processes: dict[Connection, _Forked | subprocess.Popen[bytes]] = {}
        self.stop = weakref.finalize(self, _stop, self._processes, self._folder, os.getpid())
        modules = list(sys.modules.items())
        files = {name: str(module.__file__) for name, module in modules if name.startswith(LOADED_FROM_A_FILE)}
        for number in range(math.prod(shape)):
            setup = Setup(number, shape, device, self._folder, os.getpid(), files)
            ours, theirs = Pipe()
            with theirs:
                self._processes[ours] = (
                    _spawn(ours, theirs, setup) if heirlooms is None else _Forked(theirs, setup, heirlooms)
                )
        try:
            self.ask(None, _START_SECONDS)
        except Died as death:
            raise Unsupported(f"the ranks could not be started: {death}") from None

    def ask(self, request: bytes | None, seconds: float) -> Any:
        try:
            for connection in self._processes if request else ():
                with contextlib.suppress(OSError):
                    connection.send_bytes(request or b"")
            answers = self._collect(seconds)
        except BaseException:
            self.stop()
            raise
        errors = {number: answer for number, answer in sorted(answers.items()) if isinstance(answer, Raised)}
        if not errors:
            return [answers[number] for number in sorted(answers)]
        first = next(iter(errors.values()))
        if list(errors.values()) == [first] * len(self._processes):
            raise RankError(first)
        self.stop()
        raise RankError(first, [number for number, error in errors.items() if error == first])

    def _collect(self, seconds: float) -> dict[int, Any]:
        numbers = {connection: number for number, connection in enumerate(self._processes)}
        answers: dict[int, Any] = {}
        deadline, raised = time.monotonic() + seconds, False
        while waiting := [connection for connection, number in numbers.items() if number not in answers]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready and raised:
                break
            if not ready:
                raise Died(f"the ranks did not finish within {seconds:g} s", timed_out=True)
            for connection in filter(ready.__contains__, waiting):
                try:
                    answer = answers[numbers[connection]] = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    raise Died(self._fate(numbers[connection], self._processes[connection].wait())) from None
                if isinstance(answer, Raised) and not raised:
                    deadline, raised = time.monotonic() + _GRACE_SECONDS, True
        return answers

    def _fate(self, number: int, code: int) -> str:
        fate = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        log = self._folder / f"log{number}"
        said = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        return f"rank {number} {fate}" + (f". Its last output: {said[-1].strip()[:200]}" if said else "")


class _Forked:
    """Not a multiprocessing.Process, which a daemonic worker may not start."""

    def __init__(self, connection: Connection, setup: Setup, heirlooms: dict[int, Any]) -> None:
        self._code: int | None = None
        self._pid = os.fork()
        if self._pid == 0:
            try:
                rank.heirlooms.update(heirlooms)
                rank.serve(connection, setup)
            except SystemExit as request:
                os._exit(request.code if isinstance(request.code, int) else 1)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def kill(self) -> None:
        if self._code is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._code is None:
            self._code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._code


class _Pickler(cloudpickle.Pickler):
    heirlooms: dict[int, Any]

    @classmethod
    def dumps(cls, value: Any, heirlooms: dict[int, Any]) -> bytes:
        buffer = io.BytesIO()
        pickler = cls(buffer)
        pickler.heirlooms = heirlooms
        pickler.dump(value)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        return (rank.heirloom, (id(value),)) if id(value) in self.heirlooms else super().reducer_override(value)


def _is_worth_inheriting(value: Any) -> bool:
    """Modules are left out, since their weights change."""
    return callable(value) and not isinstance(value, torch.nn.Module) and value is not rank.heirloom


def _spawn(ours: Connection, theirs: Connection, setup: Setup) -> "subprocess.Popen[bytes]":
    """Unlike multiprocessing's, these do not run the user's script again."""
    command = [sys.executable, "-c", _FRESH_RANK, str(theirs.fileno())]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    ours.send(sys.path)
    ours.send(setup)
    return process


def _stop(processes: dict[Connection, Any], folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    for process in processes.values():
        process.kill()
    for connection, process in processes.items():
        process.wait()
        connection.close()
    shutil.rmtree(folder, ignore_errors=True)
