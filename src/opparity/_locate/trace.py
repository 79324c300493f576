"""A model's run as a list of operations. It holds the weights and inputs, and few activations."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Step, Tensor, Var, substitute
from opparity._cases.values import values_of
from opparity._models.graph import Graph, Node

_PRODUCT = re.compile(r"linear$|conv|attention|mm$|matmul")
_BYTES_KEPT = 2**28
"""Of the results of products, which take most of the time of a replay."""


@dataclass(eq=False, kw_only=True)
class Operation(Node):
    """Its `call` is exactly what the model called."""

    step: Step | None
    """The same as data, if it can be checked."""
    takes_gradient: bool
    narrows_to: torch.dtype | None
    """The dtype to which autocast converts this call's operands."""


@dataclass
class Trace:
    seed: int
    operations: list[Operation] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    """Shape, dtype and strides. Those that no operation makes hold their elements too."""
    foreign: dict[int, torch.Tensor] = field(default_factory=dict)
    """The given tensors that are not dense, and so have no description."""
    weights: dict[int, str] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    memory: dict[int, int] = field(default_factory=dict)
    returns: list[tuple[str, int]] = field(default_factory=list)
    """These five are as in a `Graph`."""
    _kept: dict[Operation, dict[int, torch.Tensor]] = field(default_factory=dict, init=False)

    def graph(self) -> Graph:
        """With a copy of the weights and inputs."""
        made = {value for operation in self.operations for value in operation.makes}
        sources = {value: self._source(value) for value in range(len(self.values)) if value not in made}
        tracked = {value for value, spec in enumerate(self.values) if spec.requires_grad}
        ends = self.inputs, dict(self.outputs), self.weights
        return Graph(list(self.operations), sources, *ends, self.memory, tracked, self.returns)

    def _source(self, value: int) -> torch.Tensor:
        if value in self.foreign:
            return self.foreign[value]
        spec = self.values[value]
        return values_of(spec) if spec.given is None else InputBuffers({"": spec}).fresh().tensors[""].detach()

    @cached_property
    def readers(self) -> dict[int, list[Operation]]:
        readers: dict[int, list[Operation]] = {}
        for operation in self.operations:
            for value in operation.reads:
                readers.setdefault(value, []).append(operation)
        return readers

    def is_written(self, value: int) -> bool:
        return any(value in reader.rewritten.values() for reader in self.readers.get(value, ()))

    def signature(self, operation: Operation) -> str:
        """Equal for the operations of identical layers."""
        assert operation.step is not None
        operands = [self.values[value] for value in operation.reads]
        step = substitute((operation.step.args, operation.step.kwargs), Var, lambda v: operation.reads.index(v.index))
        return repr((operation.name, step, operands, operation.takes_gradient))

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum(self.values[value].numel * self.values[value].dtype.itemsize for value in values)

    @cached_property
    def _worth_keeping(self) -> set[Operation]:
        """The first products whose results nothing writes to, through any view."""
        written = {self.memory.get(value) for operation in self.operations for value in operation.rewritten}
        products = [
            operation
            for operation in self.operations
            if _PRODUCT.search(operation.short_name) and written.isdisjoint(map(self.memory.get, operation.makes))
        ]
        totals = itertools.accumulate(self.bytes_of(operation.makes) for operation in products)
        return {operation for operation, total in zip(products, totals, strict=True) if total <= _BYTES_KEPT}

    def replay(self, wanted: Sequence[Operation]) -> Iterator[tuple[Operation, dict[int, torch.Tensor]]]:
        """Runs the model again, and stops before each wanted operation with its operands. Only live values are kept."""
        stops, live = set(wanted), dict[int, torch.Tensor]()
        for operation in self.operations[: max((stop.index + 1 for stop in stops), default=0)]:
            for value in operation.reads if operation in stops or operation not in self._kept else ():
                if value not in live:
                    live[value] = self._source(value)
            if operation in stops:
                yield operation, {value: live[value] for value in operation.reads}
            with torch.no_grad():
                made = self._kept.get(operation) or operation.run(live)
            if operation in self._worth_keeping:
                self._kept[operation] = made
            live |= made
            for value in (*operation.reads, *operation.makes):
                if self.readers.get(value, [operation])[-1] is operation:
                    live.pop(value, None)
