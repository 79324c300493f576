"""Two profiles side by side."""

from collections.abc import Sequence
from typing import Any

from opparity._core import text
from opparity._core.errors import UsageError
from opparity._profile.rows import Row
from opparity._profile.totals import By, Total, overall
from opparity._profile.views import table


def grouping(by: By) -> By:
    if by in (By.CALL, By.TREE):
        raise UsageError(f"Profiles are compared by op, module, class, phase or kernel, not by {by}.")
    return by


def pairs(rows: Sequence[Row], before: Sequence[Row], by: By) -> list[tuple[Total, Total]]:
    """Each group with the same group of the earlier profile, the largest change in time first."""
    sides = [{total.key: total for total in table.grouped(side, by)} for side in (rows, before)]
    found = [(sides[0].get(key) or Total(*key), sides[1].get(key) or Total(*key)) for key in sides[0] | sides[1]]
    return sorted(found, key=lambda pair: -abs(pair[0].ns - pair[1].ns))


def render(
    rows: Sequence[Row], before: Sequence[Row], by: By, width: int | None = None, limit: int | None = None
) -> str:
    names, found = table.names(by), pairs(rows, before, by)
    body = [[*(name(now) for name in names.values()), *_cells(now, then)] for now, then in found[:limit]]
    header = [*names, "calls before", "calls", "time before", "time", "change", "ratio"]
    lines = [text.columns(header, body, [False] * len(names) + [True] * 6, width), ""]
    lines += [f"{len(found) - len(body):,} more rows changed less."] if len(body) < len(found) else []
    return "\n".join([*lines, *notes(rows, before)])


def as_json(rows: Sequence[Row], before: Sequence[Row], by: By, limit: int | None = None) -> dict[str, Any]:
    def record(now: Total, then: Total) -> dict[str, Any]:
        figures = ("calls", "ns", "flops", "bytes")
        names = {name: getattr(now, name) for name in ("direction", "op", "module", "kernel", "phase")}
        return (
            names | {name: getattr(now, name) for name in figures} | {f"{n}_before": getattr(then, n) for n in figures}
        )

    return {"by": by, "rows": [record(*pair) for pair in pairs(rows, before, by)[:limit]], "notes": notes(rows, before)}


def notes(rows: Sequence[Row], before: Sequence[Row]) -> list[str]:
    now, then = overall(rows), overall(before)
    lines = ["In all: {} calls before and {} now, {} before and {} now ({}, {}).".format(*_cells(now, then))]
    if (now.device_ns is None) != (then.device_ns is None):
        lines.append("One profile has device times and the other only host times, so the two do not compare.")
    return lines


def _cells(now: Total, then: Total) -> list[str]:
    change = f"{'-' if now.ns < then.ns else '+'}{text.duration(abs(now.ns - then.ns))}"
    ratio = "gone" if not now.calls else "new" if not then.calls else f"{now.ns / then.ns:.2f}x" if then.ns else "-"
    return [f"{then.calls:,}", f"{now.calls:,}", text.duration(then.ns), text.duration(now.ns), change, ratio]
