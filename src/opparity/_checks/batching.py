"""Which cases share a graph, and what becomes of the others when it raises."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

from opparity._cases.case import Case
from opparity._checks import errors
from opparity._checks.pending import Pending
from opparity._checks.subject import Subject
from opparity._targets.base import Died, Refused, Target

_TRIES = 3


def batches(
    groups: list[list[Pending]], target: Target, built: Container[tuple[Any, ...]]
) -> Iterator[list[list[Pending]]]:
    """The groups that can share a graph. One whose own graph is `built` already stays alone.

    Inference and training graphs are compiled differently, and random calls need the stream to themselves.
    """
    kinds: dict[Any, list[list[Pending]]] = defaultdict(list)
    for number, group in enumerate(groups):
        reference = group[0].reference
        # Whether a call draws can depend on its values, as rrelu's does.
        alone = any(member.reference.random for member in group) or group[0].graph_key in built
        alone |= _needs_own_graph(group[0].subject, reference.case)
        takes_gradient = any(tensor.requires_grad for tensor in reference.case.tensors.values())
        case = reference.case
        kind = takes_gradient, not case.backward, not case.arguments, not case.transform, target.group(case)
        kinds[number if alone else kind].append(group)
    size = target.batch_size
    for members in kinds.values():
        yield from (members[start : start + size] for start in range(0, len(members), size))


def parts(groups: list[list[Pending]], error: Exception) -> list[list[list[Pending]]]:
    """Each call that the error names by itself, or else halves."""
    culprits = error.culprits if isinstance(error, Refused) else set()
    rest = [group for place, group in enumerate(groups) if group and place not in culprits]
    alone = [[group] for place, group in enumerate(groups) if group and place in culprits]
    parts = [*alone, rest] if alone else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    return [part for part in parts if part]


def hopeless(error: Exception, times: int, turn: int, built: bool, members: Sequence[Pending]) -> bool:
    """Whether a graph that has raised `times` by this `turn`, now for the first member, would for the others."""
    if times <= turn:
        return False
    if not built:
        return True
    # In a sequence the next call is another call, and so is one whose values give it other shapes.
    alike = len({_result_shapes(member) for member in members}) == 1 and not members[0].asked.history
    return alike and _whatever_the_values(error, times)


def _needs_own_graph(subject: Subject, case: Case) -> bool:
    return bool(case.transform and case.transform.outside) or (bool(case.history) and subject.op is None)


def _result_shapes(member: Pending) -> tuple[object, ...]:
    return tuple(getattr(value, "shape", None) for value in member.reference.eager.of_kind("output").values())


def _whatever_the_values(error: Exception, times: int) -> bool:
    """Whether a graph that has raised on each draw so far would on the rest. One that is compiled lazily tries anew."""
    return times >= _TRIES or errors.declined(error) is not None or isinstance(errors.cause_of(error), Died)
