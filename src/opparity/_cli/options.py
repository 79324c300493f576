"""Options that several commands share, and the parsing of what users type."""

import ast
import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from typer import Option

from opparity._core.errors import UsageError, unusable_out
from opparity._core.settings import DEFAULT_TIMEOUT
from opparity._core.vocabulary import Status
from opparity._store.records import Shard

Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="A module or file that registers a device, backend or operator."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else on stdout.")]
ConfigFile = Annotated[
    Path | None,
    Option(
        "--config", metavar="FILE", help="The settings file. By default, the nearest opparity.toml or [tool.opparity]."
    ),
]
NoConfig = Annotated[bool, Option("--no-config", help="Read no settings file.")]
Impl = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own version of the operator.")]
Jobs = Annotated[int | None, Option(metavar="N", min=1, help="Worker processes. By default, one for each core.")]
Timeout = Annotated[
    str | None, Option(metavar="SECONDS", help=f"The limit for one case, by default {DEFAULT_TIMEOUT}.")
]
RunOut = Annotated[
    Path | None, Option(metavar="DIR", help="A new or empty folder for the run's settings, results and repros.")
]


def exit_with(status: Status) -> typer.Exit:
    return typer.Exit({Status.PASS: 0, Status.FAIL: 1}.get(status, 3))


def listed(values: Sequence[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values with commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()] if values else None


def shard(text: str | None) -> Shard:
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:/|of)\s*(\d{1,9})\s*", "1/1" if text is None else text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return Shard(int(found[1]), int(found[2]))


def existing_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"{name} is a folder. Name the files in it." if path.is_dir() else f"There is no file {name}.")
    return path.resolve()


def verify_folder(folder: Path | None) -> None:
    """Before the run, so that its findings are not lost at the end."""
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise unusable_out(folder, error) from None


def key_values(pairs: Sequence[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise UsageError(f"--target-option takes KEY=VALUE, not {pair!r}.")
        try:
            options[key] = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            options[key] = text
    return options


@contextlib.contextmanager
def own_stdout() -> Iterator[TextIO]:
    """The real stdout. Meanwhile anything else that prints, even from C, goes to stderr."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as real:
        os.dup2(2, 1)
        try:
            yield real
        finally:
            sys.stdout.flush()
            os.dup2(real.fileno(), 1)


def print_json(value: Any, stream: TextIO) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), file=stream)
