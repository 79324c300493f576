"""The rows for programs, as JSON or CSV. Their fields are released: add to them, never rename."""

import json
from collections.abc import Sequence
from typing import Any

from opparity._core import text
from opparity._profile.arguments import to_json
from opparity._profile.rows import Row
from opparity._profile.totals import By, overall
from opparity._profile.views import table

_FIELDS = ("op", "direction", "calls", "flops", "bytes", "host_ns", "device_ns", "transfer_ns")
_FIELDS_DERIVED = ("intensity", "flops_per_s", "bytes_per_s", "modelled")
_OF_GROUP = {By.OP: (), By.PHASE: (), By.KERNEL: ("kernel",)}
_LATER = ("phase", "allocated", "peak")
_OF_CALL = ("index", "forward", "seq", "source", "layer", "arguments")


def as_json(
    rows: Sequence[Row], view: table.View, wall_ns: int | None = None, more: Sequence[str] = ()
) -> dict[str, Any]:
    whole = overall(rows)
    notes = [*table.notes(rows, whole, wall_ns), *more]
    return {"by": view.by, "rows": _records(rows, view), "modelled": whole.modelled, "notes": notes}


def as_csv(rows: Sequence[Row], view: table.View) -> str:
    header = (*_names(view.by), *(_OF_CALL if view.by is By.CALL else ()), *_LATER)
    records = (record.values() for record in _records(rows, view))
    return text.as_csv(header, ([json.dumps(v) if isinstance(v, list) else v for v in record] for record in records))


def _names(by: By) -> tuple[str, ...]:
    return *_FIELDS, *_FIELDS_DERIVED, *_OF_GROUP.get(by, ("module",))


def _records(rows: Sequence[Row], view: table.View) -> list[dict[str, Any]]:
    return [
        {name: getattr(total, name) for name in _names(view.by)}
        | ({name: to_json(getattr(total.row, name)) for name in _OF_CALL} if total.row else {})
        | {name: getattr(total.row or total, name) for name in _LATER}
        for total in table.grouped(rows, view.by, view.depth)[: view.limit]
    ]
