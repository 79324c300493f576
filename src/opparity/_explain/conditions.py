"""A trigger: the conditions under which a cause shows, as words and as predicates on a case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opparity._cases.case import Case
from opparity._core.text import plural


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
