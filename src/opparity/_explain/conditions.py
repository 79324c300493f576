"""A trigger: the conditions under which a cause shows, as words and as predicates on a case."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from opparity._cases.case import Case
from opparity._core.text import plural
from opparity._explain import edits


@dataclass(frozen=True)
class Condition:
    """Something without which the smallest failing case passes."""

    text: str
    key: str = ""
    """Names the condition without its figures, so that it stays the same from seed to seed. May be empty."""
    holds: Callable[[Case], bool] = lambda _: True
    dtypes: tuple[str, ...] = ()
    """The dtypes that it names."""
    elements: int = 0
    """For a condition on size, that of the smallest case's largest argument."""
    trait: str = ""
    """What a known failure calls it, if anything."""


@dataclass(frozen=True)
class Trigger:
    conditions: Sequence[Condition] = ()
    otherwise: str = ""
    """Why ablation was not carried through, if it was not."""
    passed: int | None = None
    """How many of the subject's cases passed, in the search or in shrinking, if that is known."""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(sorted({condition.key for condition in self.conditions} - {""}))

    @property
    def explained(self) -> bool:
        return not self.otherwise

    def covers(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    def __str__(self) -> str:
        if self.conditions:
            return f"only when: {', '.join(condition.text for condition in self.conditions)}"
        if self.otherwise or self.passed == 0:
            return self.otherwise or "always: no call that was tried passes"
        others = f", although {plural(self.passed, 'other case')} passed" if self.passed else ""
        return f"no condition was found: the simplest call fails too{others}"


def traits_of_the_call(case: Case) -> Iterator[str]:
    """What can be said of a case apart from its values, in the words of known failures."""
    tensors, backward = case.tensors.values(), case.backward
    data = [tensor.dtype for tensor in tensors if not edits.is_index(tensor) and tensor.dtype != torch.bool]
    present = {
        "empty": any(tensor.numel == 0 for tensor in tensors),
        "mixed dtypes": len(set(data)) > 1,
        "strided": any(tensor.layout != "contiguous" for tensor in tensors),
        "strided out": case.out_layout != "contiguous",
        "strided gradient": backward is not None and backward.cotangent != "contiguous",
        "shared memory": any(tensor.storage is not None for tensor in tensors),
        "sharded": bool(case.placement),
        "fused": bool(case.producer),
        "after other calls": bool(case.history),
        "frozen": backward is not None and any(t.inexact and not t.requires_grad for t in case.arguments.values()),
        case.form: case.form != "function",
    }
    yield from (trait for trait, holds in present.items() if holds)
    if backward is not None and backward.mode != "plain":
        yield backward.mode
    if case.invalid is not None:
        yield from ("invalid", "extreme", f"invalid: {case.invalid}")
    for name, value in case.kwargs.items():
        yield from (f"{name}=*", f"{name}={value}") if isinstance(value, bool | str) else [f"{name}=*"]
    if case.program is not None:
        yield from (f"calls {step.op}" for step in case.program.steps)
