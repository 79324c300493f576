"""Kernel times for a live profile. PyTorch's profiler traces the device, with a mark around each of our calls."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from opparity import _torch_private as private
from opparity._profile.rows import Row
from opparity._profile.traces import kineto, timeline
from opparity._profile.traces.timeline import Kind

_MARK = "opparity::call_"


def accelerators() -> set[ProfilerActivity]:
    return set(torch.profiler.supported_activities()) - {ProfilerActivity.CPU}


@contextlib.contextmanager
def timing(rows: list[Row]) -> Iterator[bool]:
    """Gives the rows their kernels at the end. Yields whether it is listening, which only one profiler can be."""
    if not accelerators() or private.is_profiling():
        yield False
        return
    profiler = torch.profiler.profile(activities=accelerators() | {ProfilerActivity.CPU})
    with warnings.catch_warnings(action="ignore"):
        # It warns that events do not last from one cycle to the next, and there is only one.
        profiler.start()
    try:
        yield True
    finally:
        profiler.stop()
        if rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "trace.json")
                profiler.export_chrome_trace(str(path))
                _attach(rows, path)


def marking(op: Any, row: Row) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with private.profiler_range(f"{_MARK}{row.index}"):
            return op(*args, **kwargs)

    return call


def _attach(rows: list[Row], path: Path) -> None:
    with path.open("rb") as file:
        trace = kineto.read(file, path)
    for spans in trace.threads.values():
        spans[:] = [span for span in spans if span.kind is not Kind.OPERATOR or span.name.startswith(_MARK)]
    traced = [row for row in timeline.rows(trace) if row.kernels]
    if not traced:
        return
    marked = {row.op: row.kernels for row in traced}
    for row in rows:
        row.kernels = marked.get(f"{_MARK}{row.index}", ())
    # Kernels that no operator launched, such as Triton's.
    for row in traced:
        if not row.op.startswith(_MARK):
            rows.append(Row(row.op, layer=row.layer, node=row.node, index=len(rows), kernels=row.kernels))
