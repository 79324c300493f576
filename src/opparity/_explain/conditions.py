"""The parts of a trigger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opparity._cases.case import Case


@dataclass(frozen=True)
class Condition:
    """Something without which the smallest failing case passes."""

    text: str
    key: str
    """Names the condition without its figures, so that it stays the same from seed to seed. May be empty."""
    holds: Callable[[Case], bool]


@dataclass(frozen=True)
class Trigger:
    conditions: Sequence[Condition] = ()
    otherwise: str = "always: no simpler call that was tried passes"

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(sorted({condition.key for condition in self.conditions} - {""}))

    @property
    def explained(self) -> bool:
        """Whether ablation was carried through."""
        return bool(self.conditions) or self.otherwise == Trigger.otherwise

    def covers(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    def __str__(self) -> str:
        return f"only when: {', '.join(c.text for c in self.conditions)}" if self.conditions else self.otherwise
