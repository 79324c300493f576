"""What `locate` and `check --from` leave in `--out`: one file, so that the folder may hold anything else too."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from opparity._core.files import replace_file
from opparity._core.known import Scope
from opparity._core.measurements import MeasuredCall
from opparity._core.result import Finding, Result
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
    path: tuple[MeasuredCall, ...] = ()
    """Empty for a workload, whose calls have no one order."""
    scopes: dict[str, tuple[Scope, ...]] = {}
    """By finding id, what known failures would have to say in order to cover it."""


def write(
    folder: Path,
    header: Header,
    result: Result,
    cells: Mapping[str, tuple[Cell, ...]],
    path: tuple[MeasuredCall, ...],
    scopes: Mapping[str, tuple[Scope, ...]] | None = None,
) -> None:
    """Replaces an earlier record at one stroke. Its repros stay."""
    result = replace(result, resolution={dtype: e for dtype, e in result.resolution.items() if math.isfinite(e)})
    model = Model(header=header, result=result, cells=dict(cells), path=path, scopes=dict(scopes or {}))
    replace_file(folder / FILE, records.sealed(relocated(model, lambda repro: Path(repro.name))))


def relocated(model: Model, move: Callable[[Path], Path]) -> Model:
    findings = tuple(moved(finding, move) for finding in model.result.findings)
    return structs.replace(model, result=replace(model.result, findings=findings))


def moved(finding: Finding, move: Callable[[Path], Path]) -> Finding:
    return replace(finding, repro=finding.repro and move(finding.repro))
