"""Adds known failures to a settings file. They go at its end, so the text that it had stays as it was."""

import contextlib
import gzip
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opparity._core.config import loading, schema, text
from opparity._core.errors import UsageError
from opparity._core.files import replace_file
from opparity._core.known import KnownFailure
from opparity._core.locks import lock

_FIRST_LINE = f"version = {schema.VERSION}\n"


def as_toml(entries: Iterable[KnownFailure], table: str = "") -> str:
    blocks = []
    for entry in entries:
        lines = [f"{key} = {_value(value)}" for key in schema.ENTRY_KEYS if (value := getattr(entry, key))]
        blocks.append("\n".join([f"[[{table}.known]]" if table else "[[known]]", *lines, ""]))
    return "\n".join(blocks)


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return _value(value[0]) if len(value) == 1 else f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        # JSON's escapes are TOML's too, but it leaves DEL bare, and half a surrogate pair has no spelling at all.
        return json.dumps(value.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)


def add(path: Path, entries: Sequence[KnownFailure], table: str = "") -> list[KnownFailure]:
    """Returns those that the file did not have. It is made if there is none, and is never left half written."""
    real = Path(os.path.realpath(path))
    try:
        with _locked(real.parent):
            before = text.read(real) if real.exists() else text.Text(_FIRST_LINE)
            had = loading.parse(path, before).known
            fresh = [entry for entry in entries if all(replace(one, reason=entry.reason) != entry for one in had)]
            if fresh:
                if real.exists():
                    real.open("ab").close()  # A rename would get round a read-only file.
                replace_file(real, _extended(path, before, as_toml(fresh, table), len(had) + len(fresh)))
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}. It is unchanged.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return fresh


def _extended(path: Path, before: text.Text, addition: str, count: int) -> bytes:
    gap = "" if not before.plain or before.plain.endswith("\n\n") else "\n" if before.plain.endswith("\n") else "\n\n"
    line_end = next((end for end in ("\r\n", "\r") if end in before.content), "\n")
    after = before._replace(content=before.content + (gap + addition).replace("\n", line_end))
    data = after.content.encode(after.encoding)
    if len(data) > text.MOST_BYTES:
        raise UsageError(f"The entries would take it past {text.MOST_BYTES >> 20} MiB, so it is unchanged.")
    with contextlib.suppress(UsageError):
        if len(loading.parse(path, after).known) == count:
            return gzip.compress(data) if after.compressed else data
    heading = addition.partition("\n")[0]
    raise UsageError(
        f"Entries cannot follow a list or table that is written inline, so the file is unchanged. Remove `known = []`, "
        f"or write each entry under {heading}; or leave out --write and paste them in."
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that two commands at once do not lose each other's entries, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            lock(descriptor, wait=True)
        yield
    finally:
        os.close(descriptor)
