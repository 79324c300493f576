"""Workers on a Dask cluster. Dask reruns what a lost worker was doing; all decisions stay with the coordinator."""

import contextlib
import itertools
import logging
import time
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from opparity._core.errors import UsageError, summary
from opparity._workers import host
from opparity._workers.process import Answer, Death, Message

_CONNECT_SECONDS = 10
_EMPTY_SECONDS = 120
"""How long to wait for a cluster that has no workers."""
_ATTEMPTS = 3


class Cluster:
    def __init__(self, address: str, files: dict[Path, bytes]) -> None:
        try:
            import distributed
        except ImportError:
            install = 'pip install ".[cluster]"'
            raise UsageError(f"--scheduler needs Dask. In opparity's checkout, run: {install}") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"There is no Dask scheduler at {address} ({summary(error)}).") from None
        try:
            self._client.wait_for_workers(1, timeout=_EMPTY_SECONDS)
        except TimeoutError:
            self.close()
            raise UsageError(f"The Dask scheduler at {address} has had no worker for {_EMPTY_SECONDS} s.") from None
        self._files = files
        turns = sorted((turn, where) for where, threads in self._client.nthreads().items() for turn in range(threads))
        self.slots = len(turns)
        self._places = itertools.cycle(where for _, where in turns)

    def worker(self) -> "_RemoteWorker":
        return _RemoteWorker(
            self._client, next(self._places), host.WorkerSpec(self._files, Path.cwd(), host.versions())
        )

    def close(self) -> None:
        with contextlib.suppress(OSError, TimeoutError):
            self._client.close(timeout=5)


class _RemoteWorker:
    def __init__(self, client: Any, place: str, spec: host.WorkerSpec) -> None:
        self._client, self._place, self._spec = client, place, spec
        self._closed = False
        self._host = self._submit(host.Host, spec)

    def ask(self, message: Message) -> Answer:
        for _ in range(_ATTEMPTS):
            try:
                return self._wait(self._submit(host.Host.ask, self._host, message), message.seconds)
            except (UsageError, InterruptedError):
                raise
            except (Exception, CancelledError) as error:
                if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                    raise
                problem = summary(error)
            if self._client.status != "running":
                raise ConnectionError("the Dask scheduler is gone")
            self._host = self._submit(host.Host, self._spec)
        raise ConnectionError(f"the cluster cannot run the cases ({problem})")

    def close(self) -> None:
        self._closed = True

    def _submit(self, function: Any, *args: Any) -> Any:
        key = f"opparity-{uuid.uuid4().hex}"
        return self._client.submit(function, *args, key=key, workers=[self._place], allow_other_workers=True)

    def _wait(self, future: Any, seconds: float | None) -> Answer:
        """The host keeps to the time limit once it has the message. This covers the wait for its turn."""
        began = staffed = time.monotonic()
        while not self._closed:
            with contextlib.suppress(TimeoutError):
                return future.result(timeout=1)
            now = time.monotonic()
            if seconds is not None and now > began + seconds + 1:
                future.cancel()
                return Death(0, "judge", [], "", poisoned=False, stalled=0)
            if now > staffed + _EMPTY_SECONDS / 4 and self._client.nthreads():
                staffed = now
            elif now > staffed + _EMPTY_SECONDS:
                raise InterruptedError(f"the cluster has had no worker for {_EMPTY_SECONDS} s")
        raise InterruptedError("The worker is closed.")
