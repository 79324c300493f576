"""The table for a terminal, and the notes that say how far to trust it."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opparity._core import text
from opparity._core.errors import UsageError
from opparity._profile.rows import GRAPH, NO_OPERATOR, Direction, Row
from opparity._profile.totals import By, Total, overall, totals

NO_MODULE = "(no module)"
Column = Callable[[Total], str]


class View(NamedTuple):
    by: By = By.OP
    depth: int | None = None
    limit: int | None = None
    """Of rows."""


def render(
    rows: Sequence[Row], view: View, width: int | None = None, wall_ns: int | None = None, more: Sequence[str] = ()
) -> str:
    """`more` are further notes."""
    whole, groups = overall(rows), grouped(rows, view.by, view.depth)
    header, body, numeric = cells(groups[: view.limit], view.by, whole)
    rest = groups[len(body) :]
    cut = [f"{len(rest):,} more rows are left out."] if rest else []
    return "\n".join([text.columns(header, body, numeric, width), "", *cut, *notes(rows, whole, wall_ns), *more])


def grouped(rows: Sequence[Row], by: By, depth: int | None = None) -> list[Total]:
    if by is By.KERNEL and not any(row.kernels for row in rows):
        raise UsageError("There are no kernels to group by, since no device was traced. Group by op, module or call.")
    return totals(rows, by, depth)


def cells(groups: Sequence[Total], by: By, whole: Total) -> tuple[list[str], list[list[str]], list[bool]]:
    """The header, the lines, and which columns are numbers."""
    numbers = _numbers(whole, by)
    columns = names(by) | numbers
    body = [[column(total) for column in columns.values()] for total in groups]
    return list(columns), body, [name in numbers or name in ("#", "of") for name in columns]


def module_name(total: Total) -> str:
    return total.module or (f"({total.phase})" if total.phase and total.phase not in tuple(Direction) else NO_MODULE)


def _branch(total: Total) -> str:
    *parents, own = re.split(r"\.(?!\*)", total.module or "")
    outside = f"({total.phase}, no module)" if total.phase in tuple(Direction) else module_name(total)
    return "  " * len(parents) + own if total.module else outside


def names(by: By) -> dict[str, Column]:
    op: dict[str, Column] = {"op": lambda t: t.op or ""}
    direction: dict[str, Column] = {"dir": lambda t: "bwd" if t.direction == "backward" else "fwd"}
    module: dict[str, Column] = {"class" if by is By.CLASS else "module": module_name}
    if by in (By.PHASE, By.TREE):
        return {"phase": lambda t: t.phase or ""} if by is By.PHASE else {"module": _branch}
    if by is By.CALL:
        index: dict[str, Column] = {"#": lambda t: str(t.row and t.row.index)}
        forward: dict[str, Column] = {"of": lambda t: "" if not t.row or t.row.forward is None else str(t.row.forward)}
        return (
            index | op | direction | forward | module | {"source": lambda t: (t.row and t.row.source) or text.UNKNOWN}
        )
    first: dict[str, Column] = {"kernel": lambda t: t.kernel or ""} if by is By.KERNEL else {}
    return first | (module if by in (By.MODULE, By.CLASS) else op) | direction


def _numbers(whole: Total, by: By) -> dict[str, Column]:
    columns: dict[str, Column] = {"calls": lambda t: f"{t.calls:,}", "host": lambda t: text.duration(t.host_ns)}
    if whole.device_ns is not None:
        columns["device"] = lambda t: text.duration(t.device_ns)
    if whole.transfer_ns:
        columns["transfers"] = lambda t: text.duration(t.transfer_ns)
    columns["share"] = lambda t: text.share(t.ns / whole.ns if whole.ns else None)
    if by is By.TREE:
        columns["backward"] = lambda t: text.duration(t.backward_ns)
    if whole.allocated is not None:
        columns |= {"allocated": lambda t: text.amount(t.allocated, "B"), "peak": lambda t: text.amount(t.peak, "B")}
    if by is By.TREE:
        return columns | {"FLOPs": lambda t: _at_least(t.flops, t.calls_without_flops)}
    return columns | {
        "FLOPs": lambda t: _at_least(t.flops, t.calls_without_flops),
        "bytes": lambda t: _at_least(t.bytes, t.calls_without_bytes),
        "FLOP/B": lambda t: text.amount(t.intensity),
        "FLOP/s": lambda t: text.amount(t.flops_per_s),
        "B/s": lambda t: text.amount(t.bytes_per_s),
    }


def _at_least(count: int | None, missing: int) -> str:
    if not missing:
        return text.amount(count)
    return f">{text.amount(count)}" if count else text.UNKNOWN


def notes(rows: Sequence[Row], whole: Total, wall_ns: int | None = None) -> list[str]:
    if not rows:
        return ["No operator ran."]
    clock = "host" if whole.device_ns is None else "device"
    flops, moved = _at_least(whole.flops, whole.calls_without_flops), _at_least(whole.bytes, whole.calls_without_bytes)
    of_wall = f" out of {text.duration(wall_ns)} recorded" if wall_ns and clock == "host" else ""
    lines = [
        f"{whole.calls:,} calls in {text.duration(whole.ns)} of {clock} time{of_wall}. FLOPs: {flops}. Bytes: {moved}.",
        f"{text.share(whole.modelled)} of the {clock} time has a cost model.",
    ]
    if len(phases := totals(rows, By.PHASE)) > 1 and whole.ns:
        lines.append(
            text.printable(f"Phases: {', '.join(f'{t.phase} {text.share(t.ns / whole.ns)}' for t in phases)}.")
        )
    if devices := sorted({row.device or "" for row in rows if row.untimed}):
        lines.append(
            f"There are no kernel times for {text.listed(devices)}. Its host times may cover only the launches, so no "
            "rates are given."
        )
    if whole.calls_without_flops:
        lines.append(_unmodelled(rows))
    return lines + (_kernel_notes(rows, whole) if clock == "device" else [])


def _unmodelled(rows: Sequence[Row]) -> str:
    if all(row.arguments is None for row in rows):
        return "The trace has no shapes. Record it with record_shapes=True, or under opparity.annotate()."
    names = list(dict.fromkeys(total.op or "" for total in totals([r for r in rows if r.flops is None], By.OP)))
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return text.printable(f'Unknown ("-", and ">" in sums): {", ".join(names[:5])}{more}.')


def _kernel_notes(rows: Sequence[Row], whole: Total) -> list[str]:
    kernels = [(row.op, kernel) for row in rows for kernel in row.kernels or ()]
    transfers = sum(kernel.transfer for _, kernel in kernels)
    lines = [f"Kernels: {len(kernels) - transfers:,} in {whole.device_ns:,} ns."]
    if transfers:
        lines.append(f"Transfers (memcpy, memset): {transfers:,} in {whole.transfer_ns:,} ns.")
    if graphs := [kernel.ns for _, kernel in kernels if kernel.name == GRAPH]:
        lines.append(
            f"CUDA graphs: {len(graphs):,} launches in {sum(graphs):,} ns, which cannot be split into their kernels. "
            "For those, record with nsys profile --cuda-graph-trace=node."
        )
    if strays := sum(op == NO_OPERATOR for op, _ in kernels):
        lines.append(f"Launched by no recorded operator, or before the trace began: {strays:,}, under {NO_OPERATOR}.")
    return lines
