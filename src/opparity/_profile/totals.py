"""Rows added up by call, operator, module or kernel."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opparity._profile.rows import Direction, Kernel, Row


class By(StrEnum):
    CALL = "call"
    OP = "op"
    MODULE = "module"
    KERNEL = "kernel"


@dataclass(slots=True)
class Total:
    """FLOPs and bytes are sums over the calls that have them, and rates are over those calls' time."""

    direction: Direction | None = None
    op: str | None = None
    module: str | None = None
    kernel: str | None = None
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

    def add(self, row: Row) -> "Total":
        ns = row.ns
        self.calls += 1
        self.ns += ns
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
        return _ratio(self.flops, self.flops_ns / 1e9)

    @property
    def bytes_per_s(self) -> float | None:
        return _ratio(self.bytes, self.bytes_ns / 1e9)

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


def totals(rows: Sequence[Row], by: By) -> list[Total]:
    """Calls stay in order. Groups come longest first."""
    if by is By.CALL:
        return [Total(row.direction, row.op, row.module, row=row).add(row) for row in rows]
    groups: dict[tuple[Direction, str | None, str | None, str | None], Total] = {}
    for row, kernel in _kernels(rows) if by is By.KERNEL else ((row, None) for row in rows):
        key = (row.direction, None, row.module, None) if by is By.MODULE else (row.direction, row.op, None, kernel)
        if key not in groups:
            groups[key] = Total(*key)
        groups[key].add(row)
    return sorted(groups.values(), key=lambda total: -total.ns)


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
