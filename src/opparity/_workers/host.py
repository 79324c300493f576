"""A worker on one of a cluster's machines. The Dask worker only relays, so nothing that a subject does can harm it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from opparity._core.errors import UsageError
from opparity._workers import file_bundle
from opparity._workers.process import Answer, LocalWorker, Message, start_server

_PROGRAM = "import sys; from opparity._workers.host import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class WorkerSpec:
    files: dict[Path, bytes]
    folder: Path
    """The coordinator's working folder."""
    versions: dict[str, str]


class Host:
    """Kept by Dask as a task's result, so its processes end when the coordinator lets go of it or disappears."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy on another machine starts a process of its own."""
        return Host, (self._spec,)

    def ask(self, message: Message) -> Answer:
        # A message that the coordinator has given up on may still be running in another thread.
        with self._lock:
            connection = self._connection = self._connection or self._start()
            try:
                connection.send(message)
                answer = connection.recv()
            except (EOFError, OSError):
                self._connection = None
                raise ConnectionError("opparity's process on a cluster worker ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> Connection:
        for name, version in self._spec.versions.items():
            if (ours := versions().get(name, "none")) != version:
                raise UsageError(f"A cluster worker has {name} {ours}, and this machine {version}. Install the same.")
        connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0)
        weakref.finalize(self, _dismiss, process, connection)
        connection.send(self._spec)
        return connection


def versions() -> dict[str, str]:
    """A build for another accelerator is the same release."""
    found = {}
    for name in ("opparity", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found


def serve(descriptor: int) -> None:
    with Connection(descriptor) as connection, tempfile.TemporaryDirectory(prefix="opparity-files-") as scratch:
        spec, root = connection.recv(), Path(scratch).resolve()
        file_bundle.unpack(spec.files, root)
        file_bundle.under(root, spec.folder).mkdir(parents=True, exist_ok=True)
        os.chdir(file_bundle.under(root, spec.folder))
        start_server()
        with contextlib.closing(LocalWorker(root)) as worker, contextlib.suppress(EOFError, OSError):
            threading.Thread(target=_close_with_parent, args=(worker,), daemon=True).start()
            while message := connection.recv():
                try:
                    answer: Answer | Exception = worker.ask(message)
                except Exception as error:
                    answer = error
                connection.send(answer)


def _close_with_parent(worker: LocalWorker) -> None:
    os.read(0, 1)
    worker.close()


def _dismiss(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    assert process.stdin is not None
    process.stdin.close()
    connection.close()
    threading.Thread(target=process.wait, daemon=True).start()
