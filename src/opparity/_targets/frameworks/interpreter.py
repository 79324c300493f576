"""A framework in another Python, whose crashes and hangs are findings."""

import builtins
import os
import pickle
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from opparity._core.errors import UsageError
from opparity._targets.base import Died
from opparity._targets.frameworks import serving

_START_UP_SECONDS = 120
_SHARE = 0.8
"""Of the limit for a case, so that a hang is seen here before the worker's own alarm rings."""


def executable(name: str) -> str:
    """`name` is a Python, or the folder of an environment."""
    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise UsageError(f"The target option python names {name!r}, which is no program.")
    return str(Path(found).absolute())


def plain(text: str) -> str:
    """Without the escape codes that colour it."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


class Interpreter:
    def __init__(self, python: str, prelude: str) -> None:
        self._python, self._prelude = python, prelude
        self._process: subprocess.Popen[bytes] | None = None
        self._after_an_error = False

    def answer(self, request: dict[str, Any], seconds: float | None) -> Any:
        """An error can leave a framework broken, so a death on the next call counts only in a new process."""
        if self._process is None:
            self._start()
        suspect, self._after_an_error = self._after_an_error, False
        try:
            return self._exchange(request, seconds and seconds * _SHARE)
        except Died as death:
            if death.timed_out or not suspect:
                raise
        return self.answer(request, seconds)

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        # As a command, so that this package's folder is not on its path.
        command = [self._python, "-c", Path(serving.__file__).read_text(encoding="utf-8")]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env={"OMP_NUM_THREADS": "1"} | environment
        )
        try:
            nothing = {"source": "fn = lambda: None", "arrays": [], "seed": 0, "wide": False}
            self._exchange({"prelude": self._prelude, **nothing}, _START_UP_SECONDS)
        except Exception as error:
            self.close()
            raise UsageError(f"The framework does not load in {self._python}: {error}") from None

    def _exchange(self, request: dict[str, Any], seconds: float | None) -> Any:
        process, late = self._process, threading.Event()
        assert process is not None and process.stdin is not None and process.stdout is not None

        def give_up() -> None:
            late.set()
            process.kill()

        alarm = threading.Timer(seconds or threading.TIMEOUT_MAX, give_up)
        alarm.start()
        try:
            self._log.truncate(self._log.seek(0))
            process.stdin.write(pickle.dumps(request, 4))
            process.stdin.flush()
            kind, value = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(process.wait(), late.is_set()) from None
        except BaseException:
            self.close()
            raise
        finally:
            alarm.cancel()
        if kind is None:
            return value
        self._after_an_error = True
        known = getattr(builtins, kind, None)
        raise (known if known in (NotImplementedError, MemoryError) else type(kind, (RuntimeError,), {}))(plain(value))

    def _death(self, code: int, late: bool) -> Died:
        self._log.seek(0)
        lines = plain(self._log.read(2**16).decode(errors="replace")).splitlines()
        self.close()
        if late:
            return Died("the framework's process did not finish in time", timed_out=True)
        fate = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        said = next(
            (re.sub(r"^[A-Z]\d{8} .*?\] ", "", line) for line in lines if re.match(r"F\d{8} |.*Error", line)), ""
        )
        return Died(f"the framework's process {fate}", said=said.strip()[:200])

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            process.communicate()
            self._log.close()
