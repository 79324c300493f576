"""Sorts one subject's failures into causes: shrink one, name its trigger, and set aside all that it covers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opparity._cases.case import Drawn
from opparity._checks.outcome import Failure
from opparity._core.errors import UsageError, summary
from opparity._core.vocabulary import Check, Severity, rank
from opparity._explain import edits, programs
from opparity._explain.ablate import trigger_of
from opparity._explain.conditions import Condition, Trigger
from opparity._explain.shrink import Regenerate, Shrinker, complexity, is_plain
from opparity._explain.shrink_cache import Budget, Evaluate, ShrinkCache
from opparity._judge.evidence import FEWEST

_SHRINKS_OF_A_KIND = 4
_ENOUGH_TO_DIAGNOSE = 1024
_CRASH, _TIMEOUT = Budget(signatures=60, cases=80), Budget(signatures=40, cases=60)
_STATISTIC = Budget(signatures=24, cases=24)
"""Each try of a failure that only a statistic shows takes all the evidence, and few elements can go."""
_TOO_LARGE = Trigger(otherwise="not found: the call is large, and the smaller ones that were tried do not fail so")
_LATE = Trigger(otherwise="not looked for, because the time limit was reached")


@dataclass
class Cause:
    failure: Failure
    """The smallest case."""
    trigger: Trigger
    members: list[Failure] = field(default_factory=list)
    general: bool = False
    """Whether it lies in the target as a whole, and not in the operator."""
    diagnosis: str | None = None

    @property
    def key(self) -> tuple[object, ...]:
        mismatch = self.failure.mismatch
        return *map(str, mismatch.kind), *self.trigger.key, *(("general", mismatch.manner) if self.general else ())

    @property
    def severity(self) -> Severity:
        """The worst that was met, in the search or in shrinking."""
        shrunk = [] if self.general else [self.failure]
        return max((failure.severity for failure in (*self.members, *shrunk)), key=rank)


@dataclass(frozen=True)
class Explainer:
    evaluate: Evaluate
    budget: Budget
    replay: Regenerate | None
    free_shapes: bool
    shrink: bool
    impatient: Evaluate | None = None
    """For shrinking a hang: it waits less for each case, and stops answering after a few hangs."""
    passed: int | None = None
    """How many of the subject's cases passed in the search."""

    def causes(self, failures: Sequence[Failure]) -> list[Cause]:
        causes: dict[tuple[object, ...], Cause] = {}
        kinds = dict.fromkeys(failure.mismatch.kind for failure in failures)
        for kind in sorted(kinds, key=lambda kind: (kind[1] != "output value", kind[1] != "gradient value")):
            pending = sorted((f for f in failures if f.mismatch.kind == kind), key=_priority)
            alike: list[Cause] = []
            for attempt in range(_SHRINKS_OF_A_KIND + 2 * (self.budget.width == 1)):
                if not pending or (attempt and kind[1] == "timeout"):
                    break
                found = self._explain_or_keep(pending[0])
                cause = self._root(found, list(causes.values())) or causes.setdefault(found.key, found)
                alike.append(cause)
                covered = [index == 0 or found.trigger.covers(f.case) for index, f in enumerate(pending)]
                cause.members += [failure for failure, mine in zip(pending, covered, strict=True) if mine]
                pending = [failure for failure, mine in zip(pending, covered, strict=True) if not mine]
            # What the budget leaves unexplained goes with the cause whose trigger it comes closest to.
            for failure in pending:
                misses = [sum(not c.holds(failure.case) for c in cause.trigger.conditions) for cause in alike]
                alike[misses.index(min(misses))].members.append(failure)
        # A case that passed while one cause was shrunk counts for the others too.
        if passed := max((cause.trigger.passed or 0 for cause in causes.values()), default=0):
            for cause in causes.values():
                cause.trigger = replace(cause.trigger, passed=passed)
        for cause in causes.values():
            cause.diagnosis = self._diagnosis(cause)
        return sorted(causes.values(), key=lambda cause: -rank(cause.severity))

    def plainest(self, failures: Sequence[Failure]) -> Cause:
        """For failures that are known to have one cause."""
        return self._explain_or_keep(min(failures, key=_priority))

    def _diagnosis(self, cause: Cause) -> str | None:
        """From a failure with many elements, as the smallest has too few to tell. Only ordinary values are read."""
        kind = cause.failure.mismatch.kind
        alike = [f for f in cause.members if f.mismatch.kind == kind and f.mismatch.shape and not f.case.huge]
        alike = [f for f in alike if f.severity is not Severity.EDGE and cause.trigger.covers(f.case)]
        # A result that is all zeros would be described as that, though the smallest failure's is not.
        alike = [f for f in alike if _is_zero(cause.failure) or not _is_zero(f)]
        fullest = max(alike, key=_worth_diagnosing, default=None)
        if fullest is None or fullest.case.measure or fullest.case.large or self.budget.late:
            return fullest.mismatch.diagnosis if fullest else None
        again = self.evaluate([replace(fullest.case, measure=True)])[0].failure
        return again.mismatch.diagnosis if again and again.mismatch.kind == kind else None

    def _root(self, found: Cause, causes: Sequence[Cause]) -> Cause | None:
        """The known cause that this is another face of."""
        case, mismatch = found.failure.case, found.failure.mismatch
        if mismatch.symptom in ("crash", "timeout", "output value") or case.huge:
            return None
        for cause in (cause for cause in causes if cause.trigger.key and cause.trigger.covers(case)):
            earlier = cause.failure.mismatch
            if earlier.check is mismatch.check is Check.GRADIENT and set(cause.trigger.key) <= set(found.trigger.key):
                return cause
            # A wrong output can be right by luck and show in the gradient. With new values it shows as what it is.
            again = self.evaluate([edits.redrawn(case)])[0].failure if earlier.symptom == "output value" else None
            if again and again.mismatch.kind == earlier.kind:
                return cause
        return None

    def _explain_or_keep(self, failure: Failure) -> Cause:
        """A fault of ours in shrinking must not lose the finding."""
        try:
            return self._explain(failure)
        except (InterruptedError, UsageError):
            raise
        except Exception as error:
            return Cause(failure, Trigger(otherwise=f"unknown: opparity failed while shrinking ({summary(error)})"))

    def _explain(self, failure: Failure) -> Cause:
        if failure.case.huge:
            return Cause(failure, Trigger([Condition("more than 2^31 elements", "huge", lambda case: case.huge)]))
        budget = {"crash": _CRASH, "timeout": _TIMEOUT}.get(failure.mismatch.symptom, self.budget)
        hangs = failure.mismatch.symptom == "timeout"
        evaluate = (hangs and self.impatient) or self.evaluate
        budget = replace(budget, deadline=self.budget.deadline)
        cache = ShrinkCache(programs.guarded(evaluate, failure), failure, budget)
        start = failure if hangs or (failure.case.large and not failure.company) else self._alone(cache, failure)
        together = start is None and failure.company and programs.joined([failure.ran, *failure.company])
        if together:
            # Candidates that shared a graph would keep each other company, so each gets its own.
            cache = ShrinkCache(
                lambda cases: [evaluate([case])[0] for case in cases], failure, replace(budget, width=1)
            )
            start = self._alone(cache, replace(failure, case=together))
        if self.budget.late:
            return Cause(start or failure, _LATE)
        if start is None:
            return Cause(failure, Trigger(otherwise="intermittent: the same case did not fail again by itself"))
        if not self.shrink:
            return Cause(start, Trigger(otherwise="not looked for, because shrinking is off"))
        best = self._shrunk(cache, start, None if together else self.replay)
        if best.company:
            best = self._alone(cache, best) or start
        if hangs and best is not start and not self.budget.late and self._alone(cache, best) is None:
            return Cause(start, Trigger(otherwise="not found: smaller calls are slow, but finish within the limit"))
        if best.case.large:
            return Cause(best, _TOO_LARGE)
        cache.extend(signatures=16, cases=200)
        trigger = trigger_of(cache, best)
        if together and best.case.program and len(best.case.program.steps) > 1:
            trigger = Trigger([Condition("compiled in one graph with other calls", "company")])
        if programs.is_generated(best.case):
            trigger = Trigger([programs.condition(best.case), *trigger.conditions])
        trigger = replace(trigger, passed=(self.passed or 0) + len(cache.passing) or self.passed)
        if hangs and not trigger.conditions:
            return Cause(best, Trigger(otherwise="not found in the few tries that a hang is given"))
        # A probe that was not run looks like one that did not pass, and a hang's last case has not had its full time.
        return Cause(start if hangs else best, _LATE) if self.budget.late else Cause(best, trigger)

    def _shrunk(self, cache: ShrinkCache, start: Failure, replay: Regenerate | None) -> Failure:
        """A statistic gets a few tries. If one of them makes a single element wrong, that is shrunk as usual."""
        if start.mismatch.excess:
            budget = cache.budget
            cache.extend(min(_STATISTIC.signatures, budget.signatures), _STATISTIC.cases)
            start = Shrinker(cache, start, replay, self.free_shapes).run()
            cache.budget = budget
        return start if start.mismatch.excess else Shrinker(cache, start, replay, self.free_shapes).run()

    def _alone(self, cache: ShrinkCache, failure: Failure) -> Failure | None:
        """Batching changes fusion, so only a case that fails in a graph of its own counts."""
        return cache.same_failure(self.evaluate([failure.case])[0])


def _is_zero(failure: Failure) -> bool:
    return failure.mismatch.values is not None and complex(failure.mismatch.values[0]) == 0


def _worth_diagnosing(failure: Failure) -> tuple[object, ...]:
    """Enough elements, then ordinary values, then the fewest elements."""
    elements, tensors = math.prod(failure.mismatch.shape or ()), failure.case.tensors.values()
    ordinary = all(not isinstance(tensor.values, Drawn) or tensor.values.recipe == "normal" for tensor in tensors)
    return min(elements, FEWEST), ordinary, min(elements, _ENOUGH_TO_DIAGNOSE), failure.case.measure, -elements


def _priority(failure: Failure) -> tuple[object, ...]:
    """The most severe first, then a plainly wrong number, then the one with the least to strip away."""
    steps, elements, oddities, *_ = complexity(failure.case)
    return (
        failure.case.huge,
        -rank(failure.severity),
        not is_plain(failure.mismatch),
        -min(failure.mismatch.excess or math.inf, 1e9),
        steps,
        elements > 256,
        oddities,
        elements,
    )
