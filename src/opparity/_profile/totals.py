"""Rows added up by call, operator, module, class, phase or kernel."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opparity._profile.rows import Direction, Kernel, Row

Key = tuple[Direction | None, str | None, str | None, str | None, str | None]
_SCREEN = 32
"""The rows of a tree whose depth is not given."""


class By(StrEnum):
    CALL = "call"
    OP = "op"
    MODULE = "module"
    KERNEL = "kernel"
    PHASE = "phase"
    TREE = "tree"
    CLASS = "class"


@dataclass(slots=True)
class Total:
    """FLOPs and bytes are sums over the calls that have them, and rates are over those calls' time."""

    direction: Direction | None = None
    op: str | None = None
    module: str | None = None
    kernel: str | None = None
    phase: str | None = None
    """Set for a group that is a phase, or that lies outside any module."""
    row: Row | None = None
    """The call, when there is one total for each."""
    calls: int = 0
    flops: int | None = None
    bytes: int | None = None
    host_ns: int | None = None
    device_ns: int | None = None
    transfer_ns: int | None = None
    ns: int = 0
    flops_ns: int = 0
    bytes_ns: int = 0
    calls_without_flops: int = 0
    calls_without_bytes: int = 0
    backward_ns: int = 0
    allocated: int | None = None
    peak: int | None = None
    untimed: bool = False
    """Some calls ran on a device without kernel times, so no rate is known."""

    @property
    def key(self) -> Key:
        return self.direction, self.op, self.module, self.kernel, self.phase

    def add(self, row: Row) -> "Total":
        ns = row.ns
        self.calls += 1
        self.ns += ns
        self.backward_ns += 0 if row.node is None else ns
        self.allocated, self.untimed = _plus(self.allocated, row.allocated), self.untimed or row.untimed
        self.peak = self.peak if row.peak is None else max(self.peak or 0, row.peak)
        self.host_ns = _plus(self.host_ns, row.host_ns)
        if row.kernels is not None:
            self.device_ns = _plus(self.device_ns, row.device_ns)
            self.transfer_ns = _plus(self.transfer_ns, row.transfer_ns)
        if row.flops is None:
            self.calls_without_flops += 1
        else:
            self.flops, self.flops_ns = (self.flops or 0) + row.flops, self.flops_ns + ns
        if row.bytes is None:
            self.calls_without_bytes += 1
        else:
            self.bytes, self.bytes_ns = (self.bytes or 0) + row.bytes, self.bytes_ns + ns
        return self

    @property
    def intensity(self) -> float | None:
        """FLOPs per byte, if both count the same calls."""
        comparable = self.calls_without_flops == self.calls_without_bytes
        return _ratio(self.flops, self.bytes) if comparable else None

    @property
    def flops_per_s(self) -> float | None:
        return None if self.untimed else _ratio(self.flops, self.flops_ns / 1e9)

    @property
    def bytes_per_s(self) -> float | None:
        return None if self.untimed else _ratio(self.bytes, self.bytes_ns / 1e9)

    @property
    def modelled(self) -> float | None:
        """The share of the time that is in calls with a FLOP count."""
        return _ratio(self.flops_ns, self.ns)


def _plus(total: int | None, more: int | None) -> int | None:
    return total if more is None else (total or 0) + more


def _ratio(amount: float | None, per: float | None) -> float | None:
    return None if amount is None or not per else amount / per


def overall(rows: Iterable[Row]) -> Total:
    total = Total()
    for row in rows:
        total.add(row)
    return total


def totals(rows: Sequence[Row], by: By, depth: int | None = None) -> list[Total]:
    """Calls stay in order, and so does a tree. Other groups come longest first. `depth` cuts the paths of modules."""
    if by is By.CALL:
        return [Total(row.direction, row.op, row.module, row=row).add(row) for row in rows]
    if by is By.TREE:
        return _tree(rows, depth)
    groups: dict[Key, Total] = {}
    for row, kernel in _kernels(rows) if by is By.KERNEL else ((row, None) for row in rows):
        if (key := _key(row, by, kernel, depth)) not in groups:
            groups[key] = Total(*key)
        groups[key].add(row)
    return sorted(groups.values(), key=lambda total: -total.ns)


def _key(row: Row, by: By, kernel: str | None, depth: int | None) -> Key:
    if by is By.PHASE:
        return row.direction, None, None, None, row.phase
    if by in (By.MODULE, By.CLASS):
        module = row.module and (row.module_class if by is By.CLASS else ".".join(row.module.split(".")[:depth]))
        return row.direction, None, module, None, None if row.module or row.phase in tuple(Direction) else row.phase
    return row.direction, row.op, None, kernel, None


def _tree(rows: Sequence[Row], depth: int | None) -> list[Total]:
    """Each module with all that is inside it, forward and backward. Numbered siblings are one row, marked `*`."""
    paths = {
        row.module: re.sub(r"(?<=\.)\d+(?![^.])|(?<=[a-zA-Z]_)\d+(?![^.])", "*", row.module)
        for row in rows
        if row.module
    }
    groups: dict[tuple[str, ...], Total] = {}
    outside: dict[str, Total] = {}
    for row in rows:
        if not row.module:
            outside.setdefault(row.phase, Total(phase=row.phase)).add(row)
            continue
        names = tuple(re.split(r"\.(?!\*)", paths[row.module]))
        for path in (names[: n + 1] for n in range(len(names))):
            (groups.get(path) or groups.setdefault(path, Total(module=".".join(path)))).add(row)
    depths = Counter(map(len, groups))
    fitting = (n for n in depths if sum(count for d, count in depths.items() if d <= n) + len(outside) <= _SCREEN)
    deepest, order = depth or max(fitting, default=1), {path: position for position, path in enumerate(groups)}
    shown = sorted((p for p in groups if len(p) <= deepest), key=lambda p: [order[p[: n + 1]] for n in range(len(p))])
    return [*(groups[path] for path in shown), *outside.values()]


def per_kernel(row: Row, kernels: Sequence[Kernel]) -> Iterator[tuple[Row, Kernel]]:
    """A row for each kernel. The longest carries the call's cost and host time, so that nothing counts twice."""
    longest = max(kernels, key=lambda kernel: (not kernel.transfer, kernel.ns), default=None)
    bare = dataclasses.replace(row, flops=None, bytes=None, host_ns=None)
    for kernel in kernels:
        yield dataclasses.replace(row if kernel is longest else bare, kernels=(kernel,)), kernel


def _kernels(rows: Iterable[Row]) -> Iterator[tuple[Row, str]]:
    for row in rows:
        if launched := [kernel for kernel in row.kernels or () if not kernel.transfer]:
            yield from ((part, kernel.name) for part, kernel in per_kernel(row, launched))
