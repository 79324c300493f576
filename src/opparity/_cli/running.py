"""What the commands that run cases share: what they were asked, their run folder, and their output."""

import contextlib
import errno
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from typer import Exit

from opparity._cli import options
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.settings import DEFAULT_TIMEOUT, Settings
from opparity._report import json
from opparity._store.folder import RunFolder
from opparity._store.records import Entry, Header, Shard

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Invocation:
    """What a command was asked for, before any name in it has been looked up."""

    subjects: tuple[str, ...] = ()
    impl: str | None = None
    settings: Settings = field(default_factory=Settings)
    imports: tuple[str, ...] = ()
    timeout: float = DEFAULT_TIMEOUT
    time: float | None = None
    shard: Shard = field(default_factory=Shard)
    entries: tuple[Entry, ...] = ()
    """In place of `subjects` and `impl`, when they come from a run folder."""

    @classmethod
    def of(cls, header: Header) -> "Invocation":
        sweep = header.sweep
        return cls((), None, sweep.settings, sweep.imports, sweep.timeout, sweep.time, header.shard, sweep.subjects)


@dataclass(frozen=True)
class ExecutionOptions:
    """How the work is done, which has no bearing on its results."""

    jobs: int | None = None
    scheduler: str | None = None
    store: RunFolder | None = None
    began: float = field(default_factory=time.monotonic)


@contextlib.contextmanager
def started(advice: str = "", local: bool = True) -> Iterator[TextIO]:
    """Yields the real stdout, with the fork server of `local` workers on its way. Import torch only after this.

    If the run stops short, it says why, and then gives the `advice`.
    """
    from opparity._workers import process

    try:
        with options.own_stdout() as stdout:
            if local:
                process.start_server_for_command()
            yield stdout
    except KeyboardInterrupt:
        print(f"opparity: interrupted.{advice}", file=sys.stderr)
        raise Exit(130) from None
    except OSError as error:
        if error.errno in _NO_ROOM:
            cause = f"there is no room to write in {error.filename or 'the output'} ({error.strerror})"
        elif error.filename:
            cause = f"{error.filename} cannot be used: {error.strerror}"
        elif isinstance(error, ConnectionError | InterruptedError) and error.errno is None:
            cause = str(error)
        else:
            raise
        print(f"opparity: the run stopped, because {cause}.{advice}", file=sys.stderr)
        raise Exit(3) from None


@contextlib.contextmanager
def run_folder(out: Path | None, resume: bool = False) -> Iterator[RunFolder | None]:
    if out is None:
        yield None
        return
    with contextlib.closing(RunFolder(out.expanduser(), resume)) as store:
        try:
            yield store
        except UsageError:
            store.give_up()
            raise


class Output:
    """Shows a run as it goes, and its result in words or as JSON."""

    def __init__(self, stdout: TextIO, as_json: bool, endless: bool = False) -> None:
        from opparity._report.terminal import Terminal

        self.terminal: Terminal = Terminal(stdout, as_json, endless)
        self._stdout, self._as_json = stdout, as_json

    def conclude(self, result: Result, **more: Any) -> None:
        """`more` are the command's own JSON fields."""
        self.terminal.conclude(result)
        if self._as_json:
            options.print_json(json.of_result(result) | more, self._stdout)
