"""The files that `report` and `diff` write."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from opparity._core.errors import UsageError
from opparity._store import model, reading

STDOUT = "-"
Markdown = Annotated[
    str | None, Option(metavar="FILE", help="Write Markdown that fits a job summary. For any FILE, - is stdout.")
]
_STORED = (reading.HEADER, reading.RESULTS, model.FILE)


def verify(wanted: Mapping[str, str], as_json: bool, folders: Sequence[Path]) -> None:
    """`wanted` has a file for each flag. All are checked before any is written."""
    takers = {STDOUT: "--json"} if as_json else {}
    for flag, name in wanted.items():
        path = Path(os.path.realpath(Path(name).expanduser()))
        place = name if name == STDOUT else str(path)
        if place in takers:
            where = "stdout" if name == STDOUT else name
            raise UsageError(f"{takers[place]} and {flag} would both write to {where}. Give each a file of its own.")
        takers[place] = flag
        if name == STDOUT:
            continue
        if path.is_dir():
            raise UsageError(f"{flag} {name} is a folder. Name a file.")
        for folder in (f.resolve().parent if f.is_file() else f.resolve() for f in folders):
            repro = path.suffix in (".py", ".bin") and path.parent in (folder, folder / reading.REPROS)
            if path in [folder / stored for stored in _STORED] or (repro and path.exists()):
                raise UsageError(f"{flag} would overwrite {name}, which is part of the run.")


def write(flag: str, name: str, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if name == STDOUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
        return
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise UsageError(f"{flag} {name} cannot be written: {error.strerror}.") from None
    print(f"wrote {path}", file=sys.stderr)
