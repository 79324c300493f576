"""Runs variations of one failing case, each at most once, within a budget that counts steps."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opparity._cases.case import Case
from opparity._checks.outcome import Failure, Outcome
from opparity._core.vocabulary import Status
from opparity._explain.dedup import general_key

Evaluate = Callable[[Sequence[Case]], list[Outcome]]
_COSTLY, _COSTLY_TRIES = 2**16, 3
"""While a call is large, it gets only so many tries of more than so many elements."""


@dataclass(frozen=True)
class Budget:
    signatures: int
    """New graphs, which are what costs time on a compiler."""
    cases: int
    width: int = 1
    """How many signatures are worth trying at once."""
    deadline: float | None = None
    """Only a run with a time limit has one."""

    @property
    def late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline


class ShrinkCache:
    def __init__(self, evaluate: Evaluate, failure: Failure, budget: Budget) -> None:
        self._evaluate, self._original = evaluate, failure
        self.budget = budget
        self.passing: list[Case] = []
        self._known: dict[Any, Outcome] = {}
        self._signatures: set[str] = set()
        self._costly_tries = _COSTLY_TRIES if failure.case.large else math.inf

    def extend(self, signatures: int, cases: int) -> None:
        """Allow this much more from here on."""
        self.budget = replace(
            self.budget, signatures=len(self._signatures) + signatures, cases=len(self._known) + cases
        )

    def no_longer_large(self) -> None:
        self._costly_tries = math.inf

    def outcomes(self, cases: Sequence[Case]) -> list[Outcome | None]:
        """None for a case that the budget does not reach."""
        fresh: dict[Any, Case] = {}
        for case in () if self.budget.late else cases:
            affordable = case.signature in self._signatures or len(self._signatures) < self.budget.signatures
            affordable = affordable and (case.elements <= _COSTLY or self._costly_tries > 0)
            if affordable and _key(case) not in self._known and len(self._known) + len(fresh) < self.budget.cases:
                self._signatures.add(case.signature)
                self._costly_tries -= case.elements > _COSTLY
                fresh[_key(case)] = replace(case, measure=False)
        if fresh:
            self._known |= zip(fresh, self._evaluate(list(fresh.values())), strict=True)
            self.passing += [case for key, case in fresh.items() if passed(self._known[key])]
        return [self._known.get(_key(case)) if case.signature in self._signatures else None for case in cases]

    def passes(self, case: Case | None) -> bool:
        return case is not None and passed(self.outcomes([case])[0])

    def failures(self, cases: Sequence[Case]) -> list[Failure | None]:
        """For each case, its failure if that is the same one as the original."""
        found = map(self.same_failure, self.outcomes(cases))
        return [failure and replace(failure, case=case) for case, failure in zip(cases, found, strict=True)]

    def same_failure(self, outcome: Outcome | None) -> Failure | None:
        failure, original = outcome.failure if outcome else None, self._original.mismatch
        if failure is None or failure.mismatch.kind != original.kind:
            return None
        if general_key(self._original) not in (None, general_key(failure)):
            return None
        # A plain error must not be traded for a marginal one.
        return None if failure.mismatch.small and not original.small else failure


def only_where(wanted: Callable[[Case], bool], evaluate: Evaluate) -> Evaluate:
    """Runs only the wanted cases. The others count as rejected."""

    def filtered(cases: Sequence[Case]) -> list[Outcome]:
        chosen = {position: case for position, case in enumerate(cases) if wanted(case)}
        outcomes = dict(zip(chosen, evaluate(list(chosen.values())) if chosen else (), strict=True))
        return [outcomes.get(position, Outcome(None)) for position in range(len(cases))]

    return filtered


def passed(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.status is Status.PASS


def _key(case: Case) -> Any:
    return case.signature, case.backward, case.seed, tuple(tensor.values for tensor in case.tensors.values())
