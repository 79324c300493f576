"""PyProf's listing: a line for each kernel, or for each call where no device was traced."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opparity._core import text
from opparity._core.errors import UsageError, unknown
from opparity._profile.rows import Direction, Kernel, Row
from opparity._profile.totals import per_kernel

_MATRIX_UNITS = re.compile(r"[hsdi](884|1688|8816|16816|16832)|[ghiwx]mma|tensorop|nvjet|flash|_MI\d+x\d+|xdl|mfma")
_PLAIN_UNITS = re.compile(r"ffma|simt")
_PRODUCTS = re.compile(r"aten::(.*mm(_activation)?|.*convolution.*|.*attention.*|.*_rnn.*)")


class Line(NamedTuple):
    number: int
    sub: int
    row: Row
    kernel: Kernel | None


def _tensor_cores(line: Line) -> int | None:
    """A guess from the kernel's name, as in PyProf."""
    if line.kernel is None:
        return None
    if _MATRIX_UNITS.search(line.kernel.name) and not _PLAIN_UNITS.search(line.kernel.name):
        return 1
    return 0 if _PRODUCTS.fullmatch(line.row.op) else None


def _joined(values: Sequence[Any] | None, separator: str = ",") -> str | None:
    return separator.join(map(str, values)) if values else None


# By name: PyProf's heading, whether it is a number, and the value.
_COLUMNS: dict[str, tuple[str, bool, Callable[[Line], Any]]] = {
    "idx": ("Idx", True, lambda line: line.number),
    "seq": ("SeqId", True, lambda line: line.row.seq),
    "altseq": ("AltSeqId", True, lambda line: line.row.node and line.row.own_seq),
    "tid": ("TId", True, lambda line: line.row.thread),
    "layer": ("Layer", False, lambda line: _joined(line.row.layer, ":")),
    "trace": ("Trace", False, lambda line: line.row.source),
    "dir": ("Direction", False, lambda line: "fprop" if line.row.direction is Direction.FORWARD else "bprop"),
    "sub": ("Sub", True, lambda line: line.sub),
    "mod": ("Module", False, lambda line: line.row.module),
    "op": ("Op", False, lambda line: line.row.op),
    "kernel": ("Kernel", False, lambda line: line.kernel and line.kernel.name),
    "params": ("Params", False, lambda line: _joined(line.row.arguments, ", ")),
    "sil": ("Sil(ns)", True, lambda line: line.kernel.ns if line.kernel else line.row.host_ns),
    "tc": ("TC", True, _tensor_cores),
    "device": ("Device", True, lambda line: line.kernel and line.kernel.device),
    "stream": ("Stream", True, lambda line: line.kernel and line.kernel.stream),
    "grid": ("Grid", False, lambda line: line.kernel and _joined(line.kernel.grid)),
    "block": ("Block", False, lambda line: line.kernel and _joined(line.kernel.block)),
    "flops": ("FLOPs", True, lambda line: line.row.flops),
    "bytes": ("Bytes", True, lambda line: line.row.bytes),
}


def chosen(names: Sequence[str]) -> list[str]:
    if not names:
        raise UsageError(f"-c names no column. Choose from: {', '.join(_COLUMNS)}.")
    for name in names:
        if name.lower() not in _COLUMNS:
            raise unknown("column", name, _COLUMNS)
    return [name.lower() for name in names]


def render(rows: Sequence[Row], names: Sequence[str], as_csv: bool, width: int | None) -> str:
    header, numeric, values = zip(*(_COLUMNS[name] for name in names), strict=True)
    body = ([value(line) for value in values] for line in _lines(rows))
    if as_csv:
        return text.as_csv(header, body)
    shown = ([text.UNKNOWN if cell is None else str(cell) for cell in line] for line in body)
    return text.columns(header, shown, numeric, width)


def _lines(rows: Sequence[Row]) -> Iterator[Line]:
    number = 0
    for row in rows:
        kernels = [kernel for kernel in row.kernels or () if not kernel.transfer]
        parts = [(row, None)] if row.kernels is None else per_kernel(row, kernels)
        for sub, (part, kernel) in enumerate(parts):
            number += 1
            yield Line(number, sub, part, kernel)
