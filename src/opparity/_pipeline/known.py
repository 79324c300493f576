"""Applies the known failures to judged cases, before anything is shrunk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opparity._cases.case import Case
from opparity._catalog import lookup
from opparity._checks.outcome import Outcome
from opparity._core.known import Facts, KnownFailure
from opparity._core.vocabulary import Status
from opparity._explain import programs
from opparity._explain.traits import facts_of
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor
from opparity._store.records import Tried

Entries = dict[int, KnownFailure]
"""By their position in the settings."""


class KnownFailures:
    """Excuses the failures that an entry covers, and counts what became of each entry's cases."""

    def __init__(self, subject: str, executor: Executor) -> None:
        self._subject, self._executor, self._settings = subject, executor, executor.context.settings
        self._passed, self._failed, self._hung = Counter[int](), Counter[int](), Counter[int]()

    @property
    def tried(self) -> tuple[Tried, ...]:
        return tuple(
            Tried(n, self._passed[n], self._failed[n], self._hung[n]) for n in sorted(self._passed + self._failed)
        )

    def excused(self, outcome: Outcome, name: str | None = None) -> Outcome:
        """The outcome as `known`, with the entry's reason and no failure, if an entry for `name` covers it."""
        failure = outcome.failure
        if failure is None or not (entries := self._entries(name)):
            return outcome
        how = _facts(failure.case), failure.mismatch.check, failure.mismatch.symptom, failure.severity
        if not (hits := [number for number, entry in entries.items() if entry.covers(*how)]):
            return outcome
        self._failed.update(hits)
        self._hung[hits[0]] += outcome.status is Status.TIMEOUT
        return replace(outcome, status=Status.KNOWN, reason=entries[hits[0]].reason, failure=None)

    def sift(self, outcomes: Sequence[Outcome], request: Request, name: str | None = None) -> list[Outcome]:
        """The outcomes of a request as `excused` leaves them. The passes that an entry covers are counted too."""
        sifted = [self.excused(outcome, name) for outcome in outcomes]
        # Only an entry that nothing matched can be stale, so only its passes are worth counting.
        idle = {number: entry for number, entry in self._entries(name).items() if not self._failed[number]}
        items, candidates = [], []
        for item, outcome in zip(request.items, outcomes, strict=True):
            alike = {n: e for n, e in idle.items() if outcome.status is Status.PASS and e.has_dtype(outcome.dtype)}
            if judged := {n: entry for n, entry in alike.items() if any(map(entry.has_check, outcome.judged))}:
                items.append(item)
                candidates.append(judged)
        passing = replace(request, items=tuple(items))
        if items and request.space:
            # The executor's generator has just made these cases.
            self._passed.update(self._executor.call(_admitting, passing, candidates))
        else:
            self._passed.update(_admitting(self._executor.context, passing, candidates))
        return sifted

    def _entries(self, name: str | None) -> Entries:
        """Those for an operator, by default the subject. A model's `Tensor.add_` is the catalog's `add`."""
        settings, names = self._settings, [name or self._subject]
        if names[0].startswith("Tensor.") and names[0] not in lookup.native():
            names.append(names[0].removeprefix("Tensor.").removesuffix("_"))
        return {
            number: entry
            for number, entry in enumerate(settings.known)
            if any(map(entry.names, names)) and entry.is_for(settings.target, settings.device)
        }


def _facts(case: Case) -> Facts:
    """A program of one step also has the traits of the plain call, such as its keywords."""
    facts, call = facts_of(case), programs.single_call(case)
    return facts if call is None else replace(facts, traits=facts.traits | facts_of(call).traits)


def _admitting(context: RunContext, request: Request, candidates: Sequence[Entries]) -> list[int]:
    """An entry's number for each case of the request that it admits."""
    pairs = zip(map(_facts, context.cases(request)), candidates, strict=True)
    return [number for facts, entries in pairs for number, entry in entries.items() if entry.admits(facts)]
