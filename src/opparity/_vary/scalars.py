"""Other Python numbers and flags, among the arguments and among the defaults that both sides declare."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from opparity._cases.case import Case, with_scalars
from opparity._checks import reruns
from opparity._checks.subject import Subject, signature_of
from opparity._vary.example import Example

_MOST = 8
_NEAR = 1 + 2**-10


def other_scalars(example: Example, case: Case) -> Iterator[Case]:
    """One scalar at a time. All of these have the same arguments as the example."""
    for position in range(min(len(case.scalars), _MOST)):
        yield from _others(example, case, position)


def other_defaults(example: Example, case: Case) -> Iterator[Case]:
    for name, default in itertools.islice(_defaults(example.subject, case), _MOST):
        spelled = replace(case, kwargs=case.kwargs | {name: default})
        yield from _others(example, spelled, len(case.scalars))


def _others(example: Example, case: Case, position: int) -> Iterator[Case]:
    own = case.scalars[position]

    def having(value: float) -> Case:
        return with_scalars(case, {position: value})

    values: tuple[float, ...]
    if isinstance(own, bool):
        values = (not own,)
    elif isinstance(own, float):
        # A cache may keep a second value and lose the third, or round its key.
        values = (own * 1.5, own * 6, own * 6 * _NEAR, own * _NEAR, own / 4, 1.0, 0.0) if own else (0.25, 0.125, 0.5)
    elif _matters(example, case, [having(own + 1), having(own - 1), having(0)]):
        values = (own + 1, own - 1, 2 * own, own // 2, 0, 1, -1 if own < 4 else 2)
    else:
        # The reference ignores it, so it tunes the kernel, and may have to stay a power of two.
        values = (
            (2 * own, max(own // 2, 1)) if own > 1 and not any(own in t.shape for t in case.tensors.values()) else ()
        )
    return (having(value) for value in dict.fromkeys(values) if value != own)


def _matters(example: Example, case: Case, others: list[Case]) -> bool:
    first = example.result(case)
    return first is None or any(
        (run := example.result(other)) is None or reruns.changed(reruns.values_of(first), reruns.values_of(run))
        for other in others
    )


def _defaults(subject: Subject, case: Case) -> Iterator[tuple[str, float]]:
    with contextlib.suppress(TypeError, ValueError):
        mine, theirs = signature_of(subject.function), signature_of(subject.reference)
        passed = mine.bind(*case.args, **case.kwargs).arguments
        for name, parameter in mine.parameters.items():
            shared = name in theirs.parameters and theirs.parameters[name].default == parameter.default
            by_name = parameter.kind is not parameter.POSITIONAL_ONLY
            if type(parameter.default) in (bool, int, float) and shared and by_name and name not in passed:
                yield name, parameter.default
