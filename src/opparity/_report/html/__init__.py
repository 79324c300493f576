"""The report as one HTML file. Findings are plain markup; scripts add the matrix, the plots and the filters."""

import re
from typing import Any

from opparity._core import document
from opparity._core.result import about_differences
from opparity._core.text import printable
from opparity._core.vocabulary import Check, Severity, Status
from opparity._report import facts
from opparity._store.details import DtypeCounts, RunDetails

SIGNS = {
    Status.CRASH: "‼",
    Status.TIMEOUT: "◷",
    Status.FAIL: "✕",
    Status.ERROR: "!",
    Status.KNOWN: "k",
    Status.PASS: "✓",
    Status.INCONCLUSIVE: "?",
    Status.UNSUPPORTED: "∅",
}
"""A cell of the matrix takes the first of these that any of its cases has."""
_REASONS_SHOWN = 12
_KINDS = ("float", "bfloat", "complex", "int", "uint", "bool")


def render(run: RunDetails) -> str:
    findings = run.findings
    return document.render(
        __name__,
        styles=["page.css", "matrix.css"],
        scripts=["common.js", "plots.js", "findings.js", "matrix.js"],
        run=run,
        result=run.result,
        groups={severity: [f for f in findings if f.severity is severity] for severity in reversed(Severity)},
        samples={f.id: f._evidence for f in findings if f._evidence and f._evidence.sample},
        facts=facts,
        about_differences=about_differences(run.result),
        signs=SIGNS,
        data=_data(run),
    )


def _data(run: RunDetails) -> dict[str, Any]:
    positions = {finding.id: position for position, finding in enumerate(run.findings)}
    counted = [pair for row in run.rows.values() for pair in row.dtypes.items()]
    checks = {check for _, cell in counted for check, _ in cell.checks}
    reasons: dict[str, int] = {}
    rows = [
        {
            "name": printable(name),
            "finished": row.finished,
            "findings": sorted(positions[identity] for identity in row.findings),
            "squares": {_named(dtype): _cell(cell, reasons) for dtype, cell in row.dtypes.items()},
        }
        for name, row in run.rows.items()
    ]
    return {
        "signs": SIGNS,
        "dtypes": [_named(dtype) for dtype in sorted({dtype for dtype, _ in counted}, key=_order)],
        "checks": [check for check in Check if check in checks],
        "rows": rows,
        "reasons": [printable(reason) for reason in reasons],
        "samples": [f._evidence.sample.points if f._evidence and f._evidence.sample else [] for f in run.findings],
        "axes": [f._evidence.sample.axes if f._evidence and f._evidence.sample else [] for f in run.findings],
        "path": [
            [printable(stop.op), printable(stop.module), stop.status, stop.error, stop.so_far] for stop in run.path
        ],
    }


def _cell(cell: DtypeCounts, reasons: dict[str, int]) -> list[Any]:
    """Counts by status, the same for each check, and reasons by their number in `reasons`."""
    checks: dict[Check, dict[Status, int]] = {}
    for (check, status), cases in cell.checks.items():
        checks.setdefault(check, {})[status] = cases
    why = [
        (status, reasons.setdefault(reason, len(reasons)), cases)
        for status, counts in cell.reasons.items()
        for reason, cases in counts.most_common(_REASONS_SHOWN)
    ]
    return [cell.counts, checks, why]


def _named(dtype: str) -> str:
    return printable(dtype) or "any"


def _order(dtype: str) -> tuple[int, int, str]:
    """Floats first, and each kind from wide to narrow."""
    kind = next((place for place, kind in enumerate(_KINDS) if dtype.startswith(kind)), len(_KINDS))
    bits = re.search(r"[0-9]{1,3}", dtype)
    return kind, -int(bits[0]) if bits else 0, dtype
