"""Saved traces. A file's first bytes, not its name, decide how it is read."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path

from opparity._core.errors import UsageError
from opparity._core.text import abridged, printable
from opparity._profile.rows import Row
from opparity._profile.traces import kineto, nsys, timeline


def read(path: Path, note: Callable[[str], None] = lambda _: None) -> list[Row]:
    """`note` is told of what a device did that is not in the rows."""
    with _no_collection():
        rows = timeline.rows(found := _timeline(path))
    if kinds := [f"{count:,} of {printable(kind)}" for kind, count in found.skipped.items() if count]:
        note(f"Other device activity is not counted: {abridged(kinds)}.")
    if not rows:
        raise UsageError(f"{path} has no operators and no kernels. Was anything running while it was recorded?")
    return rows


def _timeline(path: Path) -> timeline.Timeline:
    if path.suffix.lower() in (".nsys-rep", ".qdrep"):
        raise UsageError(f"{path} is an Nsight Systems report. Export it first: nsys export --type sqlite {path}")
    try:
        with path.open("rb") as file:
            return nsys.read(path) if file.peek(16).startswith(nsys.MAGIC) else kineto.read(file, path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Reading makes millions of lasting objects and no cycles, and full collections would visit them over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
