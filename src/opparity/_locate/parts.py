"""Operations of a trace as a case: a program that is fed the values which the reference gave it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opparity._cases import given
from opparity._cases.case import Backward, Case, Program, Step, Tensor, Var, substitute
from opparity._catalog import lookup
from opparity._catalog.tracing import held
from opparity._locate.trace import Operation, Trace

CALL = "programs.mixed"
"""The catalog entry that carries a program. Any would do, since its generator is never asked."""
SUBGRAPH = "patterns.parameter_dict"
"""The entry that carries a program with constant weights, which runtimes fold as they do in the model."""
Part = tuple[Operation, ...]
_BYTES_AT_ONCE = 2**26
"""Of operands. The model is run again for each such chunk, so its activations are never all kept."""


def joinable(operation: Operation) -> bool:
    """Whether its result is the same on both sides and on any device, so that later steps may build on it."""
    entry = lookup.native().get(operation.name)
    open_result = entry is not None and entry.defined_part is not None and operation.name != "Tensor.__setitem__"
    return operation.step is not None and bool(operation.reads) and not (operation.seed is not None or open_result)


def cases_of(trace: Trace, parts: Sequence[Part], entry: str) -> list[Case]:
    """One case for each part, from one replay."""
    builders = [_Builder(trace, part, entry) for part in parts]
    members: dict[Operation, list[_Builder]] = {}
    for builder in builders:
        for operation in builder.part:
            members.setdefault(operation, []).append(builder)
    for operation, operands in trace.replay(list(members)):
        for builder in members[operation]:
            builder.take(operands)
    return [builder.case() for builder in builders]


def chunks(trace: Trace, operations: Sequence[Operation]) -> Iterator[tuple[list[Operation], Sequence[Case]]]:
    """Some of the operations at a time, each with the case that makes its call on its real operands."""
    groups: dict[str, list[Operation]] = {}
    for operation in operations:
        groups.setdefault(trace.signature(operation), []).append(operation)
    for chunk in _chunks(trace, list(groups.values())):
        yield chunk, cases_of(trace, [(operation,) for operation in chunk], CALL)


def _chunks(trace: Trace, groups: Sequence[list[Operation]]) -> Iterator[list[Operation]]:
    """A signature is compiled once: its calls come together, or else by themselves, when the runner keeps its graph."""

    def size(operation: Operation) -> int:
        return trace.bytes_of(operation.reads)

    chunk: list[Operation] = []
    # A graph runs all its calls as often as its longest group needs, so groups of a like length go together.
    for group in sorted(groups, key=lambda group: (len(group), size(group[0]))):
        fitting = max(1, _BYTES_AT_ONCE // max(size(group[0]), 1))
        if len(group) > fitting:
            yield from (group[start : start + fitting] for start in range(0, len(group), fitting))
            continue
        if chunk and sum(map(size, (*chunk, *group))) > _BYTES_AT_ONCE:
            yield chunk
            chunk = []
        chunk += group
    if chunk:
        yield chunk


def narrowed(tensor: Tensor, dtype: torch.dtype | None) -> bool:
    """Whether autocast to `dtype` converts this operand."""
    return dtype is not None and tensor.dtype == torch.float32 and tensor.ndim > 0


class _Builder:
    def __init__(self, trace: Trace, part: Part, entry: str) -> None:
        self.part, self._trace, self._entry = part, trace, entry
        self._inside = {value for operation in part for value in operation.makes}
        self._gradients = any(operation.takes_gradient for operation in part)
        self._fed: dict[int, Tensor] = {}
        self._steps: list[Step] = []
        self._variables: dict[int, Var] = {}
        self._items: dict[int, tuple[Var, int]] = {}
        self._inputs = 0

    def take(self, operands: dict[int, torch.Tensor]) -> None:
        for value, tensor in operands.items():
            if value not in self._inside and value not in self._fed:
                known = self._trace.values[value]
                spec = known if value in self._trace.weights and not self._trace.is_written(value) else None
                takes = known.requires_grad and self._gradients
                self._fed[value] = replace(spec or given.from_tensor(tensor), requires_grad=takes)

    def case(self) -> Case:
        constant = self._trace.weights if self._entry == SUBGRAPH else ()
        weights = {v: t for v, t in self._fed.items() if v in constant and t.inexact and not self._trace.is_written(v)}
        inputs = {value: tensor for value, tensor in self._fed.items() if value not in weights}
        self._inputs = len(inputs)
        self._variables = {value: Var(position) for position, value in enumerate(inputs)}
        self._variables |= {value: self._add(Step(self._entry, (f"w{n}",))) for n, value in enumerate(weights)}
        last = [self._apply(operation) for operation in self.part][-1]
        whole = self._entry == CALL and bool(self.part[0].results)
        returns = (last,) if whole else tuple(dict.fromkeys(map(self._variable, self._escaping())))
        named = {f"w{number}": tensor for number, tensor in enumerate(weights.values())}
        state, construction = held(named) if self._entry == SUBGRAPH else ({}, None)
        return Case(
            self._entry,
            tuple(inputs.values()),
            state=state,
            construction=construction,
            program=Program(tuple(self._steps), returns),
            backward=Backward() if any(tensor.requires_grad for tensor in self._fed.values()) else None,
            seed=self._trace.seed,
        )

    def _apply(self, operation: Operation) -> Var:
        assert operation.step is not None

        def operand(var: Var) -> Var:
            own = self._variable(var.index)
            cast = narrowed(self._trace.values[var.index], operation.narrows_to)
            return self._add(Step("Tensor.to", (own, operation.narrows_to))) if cast else own

        result = self._add(
            Step(operation.name, *substitute((operation.step.args, operation.step.kwargs), Var, operand))
        )
        self._variables |= {new: self._variable(old) for new, old in operation.rewritten.items()}
        for value, path in operation.results.items():
            if path:
                self._items[value] = result, int(path.strip("[]"))
            else:
                self._variables[value] = result
        return result

    def _escaping(self) -> Iterator[int]:
        """Only what the model itself needs outside the part, since returning more could undo a fusion."""
        members = set(self.part)
        for operation in self.part:
            readers = {value: self._trace.readers.get(value, ()) for value in operation.makes}
            unread = not any(readers.values())
            for value, others in readers.items():
                if unread or value in self._trace.outputs.values() or not members.issuperset(others):
                    yield value

    def _variable(self, value: int) -> Var:
        if value not in self._variables:
            self._variables[value] = self._add(Step("getitem", self._items[value]))
        return self._variables[value]

    def _add(self, step: Step) -> Var:
        self._steps.append(step)
        return Var(self._inputs + len(self._steps) - 1)
