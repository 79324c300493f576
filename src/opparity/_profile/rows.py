"""One row for each operator call, whichever source it came from."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple

from opparity._profile.arguments import Arguments

NO_OPERATOR = "(no operator)"


class Direction(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Kernel(NamedTuple):
    name: str
    start: int
    ns: int
    device: int | None = None
    stream: int | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    transfer: bool = False
    """A memcpy or memset."""


class Node(NamedTuple):
    """The autograd node that a backward call runs for."""

    name: str
    seq: int | None
    thread: int | None = None
    """The thread that ran its forward call, where the trace says."""


@dataclass(slots=True, eq=False)
class Row:
    """One call. What is not known is None."""

    calls: ClassVar[int] = 1

    op: str
    arguments: Arguments | None = None
    module: str | None = None
    source: str | None = None
    layer: tuple[str, ...] = ()
    """The user's ranges and custom autograd functions around the call, outermost first."""
    own_seq: int | None = None
    """The sequence number of the autograd node that the call may have made."""
    node: Node | None = None
    thread: int | None = None
    process: int | None = None
    index: int = 0
    forward: int | None = None
    """The index of the forward call that a backward call belongs to."""
    flops: int | None = None
    bytes: int | None = None
    host_ns: int | None = None
    kernels: tuple[Kernel, ...] | None = None
    """None when no device was traced."""

    @property
    def direction(self) -> Direction:
        return Direction.FORWARD if self.node is None else Direction.BACKWARD

    @property
    def seq(self) -> int | None:
        return self.own_seq if self.node is None else self.node.seq

    @property
    def device_ns(self) -> int | None:
        return None if self.kernels is None else sum(kernel.ns for kernel in self.kernels if not kernel.transfer)

    @property
    def transfer_ns(self) -> int | None:
        return None if self.kernels is None else sum(kernel.ns for kernel in self.kernels if kernel.transfer)

    @property
    def ns(self) -> int:
        """The time that shares and rates refer to: the device's if one was traced, else the host's."""
        return (self.host_ns or 0) if self.kernels is None else sum(kernel.ns for kernel in self.kernels)
