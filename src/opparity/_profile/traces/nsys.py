"""SQLite exports of Nsight Systems, with our NVTX ranges or those of `torch.autograd.profiler.emit_nvtx`."""

import contextlib
import functools
import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opparity._core.errors import UsageError
from opparity._profile import payload
from opparity._profile.arguments import UNRECORDED, Arguments, Tensor
from opparity._profile.rows import GRAPH, Kernel
from opparity._profile.traces.timeline import OPEN, Kind, Span, Thread, Timeline, recorded

MAGIC = b"SQLite format 3\0"
_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_READ = ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE", "RUNTIME", "SYNCHRONIZATION", "CUDA_EVENT", "OVERHEAD")
"""The last three are no work of the device."""
_PUSH_POP = 59
_EMITTED = re.compile(
    r"(.*?)(?:, (?:stashed )?seq = (\d+))?(, op_id = \d+)?(?:, sizes = (\[[][\d, ]*\]))?(?:, input_op_ids = .*)?", re.S
)
_LAUNCHED = "globalPid, correlationId, start, end - start, deviceId, streamId"


def read(path: Path) -> Timeline:
    # `immutable` keeps SQLite from making lock or journal files beside the export.
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            return _Export(database, path).timeline()
    except sqlite3.OperationalError as error:
        raise UsageError(f"{path} is not laid out as an Nsight Systems export: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise UsageError(f"{path} is truncated or damaged: {error}.") from None
    except UsageError:
        raise
    except (TypeError, ValueError):
        raise UsageError(f"{path} is damaged: a time or a thread is missing, or is not a number.") from None


class _Export:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._query = database.execute
        self._tables = {name for (name,) in self._query("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if "StringIds" not in self._tables:
            raise UsageError(f"{path} is an SQLite database, but not an Nsight Systems export: it has no StringIds.")
        self._strings = dict(self._query("SELECT id, value FROM StringIds"))

    def timeline(self) -> Timeline:
        timeline = Timeline()
        ranges = self._select("NVTX_EVENTS", "globalTid, start, end, text, textId", f"eventType = {_PUSH_POP}")
        for thread, start, end, text, text_id in ranges:
            span = _span(text or self._strings.get(text_id, ""), int(start), OPEN if end is None else int(end))
            timeline.add(_thread(thread), span)
        # Each process numbers its launches on its own, and a graph launch starts many kernels.
        launched: dict[tuple[int | None, int], list[Kernel]] = {}
        for process, correlation, kernel in self._kernels():
            launched.setdefault((_thread(process or 0)[0], correlation), []).append(kernel)
        for thread, correlation, start, end in self._select(
            f"{_ACTIVITY}RUNTIME", "globalTid, correlationId, start, end"
        ):
            if kernels := launched.pop((_thread(thread)[0], correlation), None):
                timeline.add(_thread(thread), Span(Kind.LAUNCH, "", int(start), int(end), kernels=tuple(kernels)))
        for table in sorted(self._tables):
            kind = table.removeprefix(_ACTIVITY)
            if kind != table and re.fullmatch(r"\w+", kind) and kind not in _READ:
                timeline.skipped[kind] += self._query(f"SELECT count(*) FROM {table}").fetchone()[0]
        timeline.strays = [kernel for kernels in launched.values() for kernel in kernels]
        return timeline

    def _select(self, table: str, columns: str, condition: str = "1") -> Iterator[Any]:
        """An export has only the tables that it has rows for."""
        return self._query(f"SELECT {columns} FROM {table} WHERE {condition}") if table in self._tables else iter(())

    def _kernels(self) -> Iterator[tuple[int, int, Kernel]]:
        columns = f"{_LAUNCHED}, demangledName, gridX, gridY, gridZ, blockX, blockY, blockZ"
        for process, correlation, start, ns, device, stream, name, *sizes in self._select(
            f"{_ACTIVITY}KERNEL", columns
        ):
            grid, block = tuple(sizes[:3]), tuple(sizes[3:])
            yield (
                process,
                correlation,
                Kernel(self._strings.get(name, "?"), start, int(ns), device, stream, grid, block),
            )
        for process, correlation, start, ns, device, stream in self._select(f"{_ACTIVITY}GRAPH_TRACE", _LAUNCHED):
            yield process, correlation, Kernel(GRAPH, start, int(ns), device, stream)
        for name in ("Memcpy", "Memset"):
            for process, correlation, start, ns, device, stream in self._select(_ACTIVITY + name.upper(), _LAUNCHED):
                yield process, correlation, Kernel(name, start, int(ns), device, stream, transfer=True)


def _thread(packed: int) -> Thread:
    """Nsight packs host, process and thread into one number, with 24 bits for each of the last two."""
    return packed >> 24, packed & 0xFFFFFF


def _span(text: str, start: int, end: int) -> Span:
    if ours := payload.read(text):
        row, function = ours
        return Span(Kind.FUNCTION if function else Kind.OPERATOR, row.op, start, end, stated=row)
    parts = _EMITTED.fullmatch(text)
    assert parts is not None, "every part of the pattern is optional"
    name, seq, op_id, sizes = parts.groups()
    kind, name = recorded(name, seq is not None)
    by_pytorch = seq or op_id or sizes or name.startswith("aten::")
    # `record_function` ranges differ from custom functions only in having no sequence number.
    if not by_pytorch or (kind is Kind.FUNCTION and seq is None and not name.startswith("triton_")):
        return Span(Kind.LAYER, name.removeprefix("layer:"), start, end)
    return Span(kind, name, start, end, int(seq) if seq else None, _arguments(sizes) if sizes else None)


@functools.lru_cache(maxsize=4096)
def _arguments(sizes: str) -> Arguments | None:
    def argument(shape: list[Any]) -> Any:
        # Everything but a tensor with dimensions is written as [].
        if shape and isinstance(shape[0], list):
            return tuple(Tensor(tuple(item)) for item in shape)
        return Tensor(tuple(shape)) if shape else UNRECORDED

    try:
        return tuple(map(argument, json.loads(sizes)))
    except (ValueError, TypeError):
        return None
