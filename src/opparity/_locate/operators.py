"""Judges every operator of a trace on its own, which separates its error from the error that it inherits."""

from collections.abc import Iterator, Sequence

from opparity._cases.case import Case
from opparity._checks.outcome import Outcome
from opparity._locate import parts
from opparity._locate.examiner import Examiner
from opparity._locate.trace import Operation, Trace

_BYTES_AT_ONCE = 2**26
"""Of operands. The model is run again for each such helping, so its activations are never all kept."""


def judge_each(trace: Trace, examiner: Examiner) -> dict[Operation, Outcome]:
    """In the order in which the model runs them."""
    outcomes: dict[Operation, Outcome] = {}
    for chunk, cases in chunks(trace, [op for op in trace.operations if op.step is not None]):
        outcomes |= zip(chunk, examiner.judge_calls(cases), strict=True)
    return {operation: outcomes[operation] for operation in trace.operations if operation in outcomes}


def chunks(trace: Trace, operations: Sequence[Operation]) -> Iterator[tuple[list[Operation], Sequence[Case]]]:
    """Some of the operations at a time, each with the case that makes its call on its real operands."""
    groups: dict[str, list[Operation]] = {}
    for operation in operations:
        groups.setdefault(trace.signature(operation), []).append(operation)
    for chunk in _chunks(trace, list(groups.values())):
        yield chunk, parts.cases_of(trace, [(operation,) for operation in chunk], parts.CALL)


def _chunks(trace: Trace, groups: Sequence[list[Operation]]) -> Iterator[list[Operation]]:
    """A signature is compiled once: its calls come together, or else by themselves, when the runner keeps its graph."""

    def size(operation: Operation) -> int:
        return sum(trace.values[value].numel * trace.values[value].dtype.itemsize for value in operation.reads)

    chunk: list[Operation] = []
    for group in sorted(groups, key=lambda group: size(group[0]) * len(group)):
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
