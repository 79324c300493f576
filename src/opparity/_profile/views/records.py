"""The rows for programs, as JSON or CSV. Their fields are released: add to them, never rename."""

import json
from collections.abc import Sequence
from typing import Any

from opparity._core import text
from opparity._profile.arguments import to_json
from opparity._profile.rows import Row
from opparity._profile.totals import By, Total, overall
from opparity._profile.views import table

_FIELDS = ("op", "direction", "calls", "flops", "bytes", "host_ns", "device_ns", "transfer_ns")
_FIELDS_DERIVED = ("intensity", "flops_per_s", "bytes_per_s", "modelled")
_OF_GROUP = {By.CALL: ("module",), By.OP: (), By.MODULE: ("module",), By.KERNEL: ("kernel",)}
_OF_CALL = ("index", "forward", "seq", "source", "layer", "arguments")


def as_json(rows: Sequence[Row], by: By, wall_ns: int | None = None) -> dict[str, Any]:
    whole = overall(rows)
    records = [_record(total, by) for total in table.grouped(rows, by)]
    return {"by": by, "rows": records, "modelled": whole.modelled, "notes": table.notes(rows, whole, wall_ns)}


def as_csv(rows: Sequence[Row], by: By) -> str:
    header = (*_FIELDS, *_FIELDS_DERIVED, *_OF_GROUP[by], *(_OF_CALL if by is By.CALL else ()))
    records = (_record(total, by).values() for total in table.grouped(rows, by))
    return text.as_csv(header, ([json.dumps(v) if isinstance(v, list) else v for v in record] for record in records))


def _record(total: Total, by: By) -> dict[str, Any]:
    record = {name: getattr(total, name) for name in (*_FIELDS, *_FIELDS_DERIVED, *_OF_GROUP[by])}
    return record | ({name: to_json(getattr(total.row, name)) for name in _OF_CALL} if total.row else {})
