"""What `locate` and `check --from` leave in `--out`: one file, so that the folder may hold anything else too."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from opparity._core.measurements import Stop
from opparity._core.result import Result
from opparity._store import records
from opparity._store.records import Cell, Header

FILE, FORMAT, VERSION = "opparity-model.json", "opparity model", 1


class Model(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    header: Header
    result: Result
    cells: dict[str, tuple[Cell, ...]]
    """By operator."""
    path: tuple[Stop, ...] = ()
    """Empty for a workload, whose calls have no one order."""


def write(
    folder: Path, header: Header, result: Result, cells: Mapping[str, tuple[Cell, ...]], path: tuple[Stop, ...]
) -> None:
    """Replaces an earlier record at one stroke. Its repros stay."""
    finite = {dtype: error for dtype, error in result.resolution.items() if math.isfinite(error)}
    model = Model(header=header, result=replace(result, resolution=finite), cells=dict(cells), path=path)
    partial = folder / f"{FILE}.{os.getpid()}.partial"
    try:
        partial.write_bytes(records.sealed(relocated(model, lambda repro: Path(repro.name))))
        partial.replace(folder / FILE)
    finally:
        partial.unlink(missing_ok=True)


def relocated(model: Model, move: Callable[[Path], Path]) -> Model:
    findings = tuple(replace(finding, repro=finding.repro and move(finding.repro)) for finding in model.result.findings)
    return structs.replace(model, result=replace(model.result, findings=findings))
