"""A model's run as a list of operations. It holds the weights and inputs, and no activation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Step, Tensor, Var, leaves, substitute
from opparity._checks.runs import seed_everything
from opparity._locate.places import Place
from opparity._locate.watching import tensors_in


@dataclass(eq=False)
class Operation:
    """Each `Var` is a value of the trace. A tensor that is written to becomes a new value."""

    index: int
    name: str
    call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
    """Exactly what the model called."""
    step: Step | None
    """The same as data, if it can be checked."""
    results: dict[int, int | None]
    """The values that it returns, each with its position if it returns several."""
    rewritten: dict[int, int]
    """The value that each tensor has after a write, with the one that it had before."""
    place: Place
    takes_gradient: bool
    random: bool
    autocast: torch.dtype | None
    """The dtype of the autocast region that the call is in."""
    narrows_to: torch.dtype | None
    """The same, if autocast converts this call's operands."""

    @cached_property
    def reads(self) -> list[int]:
        return list(dict.fromkeys(var.index for var in leaves(self.call[1:], Var)))

    @property
    def makes(self) -> list[int]:
        return [*self.results, *self.rewritten]


@dataclass
class Trace:
    seed: int
    operations: list[Operation] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    """Shape, dtype and strides. Those that no operation makes hold their elements too."""
    foreign: dict[int, torch.Tensor] = field(default_factory=dict)
    """The given tensors that are not dense, and so have no description."""
    weights: set[int] = field(default_factory=set)
    outputs: set[int] = field(default_factory=set)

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

    def replay(self, wanted: Sequence[Operation]) -> Iterator[tuple[Operation, dict[int, torch.Tensor]]]:
        """Runs the model again, and stops before each wanted operation with its operands. Only live values are kept."""
        stops, live = set(wanted), dict(self.foreign)
        seed_everything(self.seed, "cpu")
        for operation in self.operations[: max((stop.index + 1 for stop in stops), default=0)]:
            for value in operation.reads:
                if value not in live:
                    live[value] = InputBuffers({"": self.values[value]}).fresh().tensors[""].detach()
            if operation in stops:
                yield operation, {value: live[value] for value in operation.reads}
            self._run(operation, live)
            for value in (*operation.reads, *operation.makes):
                if self.readers.get(value, [operation])[-1] is operation:
                    live.pop(value, None)

    def _run(self, operation: Operation, live: dict[int, torch.Tensor]) -> None:
        function, args, kwargs = substitute(operation.call, Var, lambda var: live[var.index])
        with torch.no_grad(), torch.autocast("cpu", operation.autocast, enabled=operation.autocast is not None):
            returned = function(*args, **kwargs)
        tensors = tensors_in(returned)
        live |= {new: live[old] for new, old in operation.rewritten.items()}
        live |= zip(operation.results, tensors, strict=False)
