"""One row for each operator call, whichever source it came from."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple

from opparity._profile.arguments import Arguments

NO_OPERATOR, GRAPH = "(no operator)", "CUDA graph"
_OPTIMISER = re.compile(r"Optimizer\.\w+#(\w+)")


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
    module_class: str | None = None
    allocated: int | None = None
    peak: int | None = None
    """In bytes: the new tensors that it returned, and all the recorded tensors that are alive after it."""
    device: str | None = None
    """That of its results, in a live profile, unless it is the CPU."""

    @property
    def phase(self) -> str:
        """`forward`, `backward`, `data`, or `optimiser` with its class. PyTorch marks the last two with ranges."""
        if self.node is not None:
            return Direction.BACKWARD.value
        for name in self.layer:
            if name.startswith("enumerate(DataLoader)"):
                return "data"
            # An optimiser's closure runs the model.
            if (found := _OPTIMISER.match(name)) and self.module is None:
                return f"optimiser ({found[1]})"
        return Direction.FORWARD.value

    @property
    def untimed(self) -> bool:
        """Whether it ran on a device of which no kernel times are known."""
        return self.device is not None and self.kernels is None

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
