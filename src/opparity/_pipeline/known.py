"""Applies the known failures to judged cases, before anything is shrunk."""

from collections.abc import Sequence
from dataclasses import replace

from opparity._checks.outcome import Failure, Outcome
from opparity._core.known import KnownFailure
from opparity._core.settings import Settings
from opparity._core.vocabulary import Status
from opparity._explain.traits import facts_of
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor
from opparity._store.records import Tried


def excused(outcome: Outcome, subject: str, settings: Settings) -> Outcome:
    """The outcome as `known`, with the entry's reason and no failure, if an entry covers it. Otherwise as it is."""
    return _excused(outcome, _covering(outcome.failure, _entries(subject, settings)), settings)


def sifted(
    outcomes: Sequence[Outcome], request: Request, subject: str, settings: Settings, executor: Executor
) -> tuple[list[Outcome], tuple[Tried, ...]]:
    """The outcomes of a request as `excused` leaves them, and what became of the cases that each entry covers."""
    entries = _entries(subject, settings)
    hits = [_covering(outcome.failure, entries) for outcome in outcomes]
    hung = [hit[0] for hit, outcome in zip(hits, outcomes, strict=True) if hit and outcome.status is Status.TIMEOUT]
    failed = {number: sum(number in hit for hit in hits) for number in entries}
    # Only an entry that nothing matched can be stale, so only its passes are worth counting.
    idle = {number: entry for number, entry in entries.items() if not failed[number]}
    passed = _passes(outcomes, request, idle, executor)
    tried = (Tried(number, passed.count(number), failed[number], hung.count(number)) for number in entries)
    return (
        [_excused(outcome, hit, settings) for outcome, hit in zip(outcomes, hits, strict=True)],
        tuple(one for one in tried if one.passed or one.failed),
    )


def _entries(subject: str, settings: Settings) -> dict[int, KnownFailure]:
    numbered = enumerate(settings.known)
    return {
        n: entry for n, entry in numbered if entry.names(subject) and entry.is_for(settings.target, settings.device)
    }


def _covering(failure: Failure | None, entries: dict[int, KnownFailure]) -> list[int]:
    if failure is None or not entries:
        return []
    facts, mismatch = facts_of(failure.case), failure.mismatch
    return [
        n for n, entry in entries.items() if entry.covers(facts, mismatch.check, mismatch.symptom, failure.severity)
    ]


def _excused(outcome: Outcome, hit: Sequence[int], settings: Settings) -> Outcome:
    return replace(outcome, status=Status.KNOWN, reason=settings.known[hit[0]].reason, failure=None) if hit else outcome


def _passes(
    outcomes: Sequence[Outcome], request: Request, entries: dict[int, KnownFailure], executor: Executor
) -> list[int]:
    """An entry's number for each passing case that it covers."""
    items, candidates = [], []
    for item, outcome in zip(request.items, outcomes, strict=True):
        if outcome.status is Status.PASS:
            alike = {n: entry for n, entry in entries.items() if entry.has_dtype(outcome.dtype)}
            if judged := {n: entry for n, entry in alike.items() if any(map(entry.has_check, outcome.judged))}:
                items.append(item)
                candidates.append(judged)
    return executor.call(_admitted, replace(request, items=tuple(items)), candidates) if items else []


def _admitted(context: RunContext, request: Request, candidates: Sequence[dict[int, KnownFailure]]) -> list[int]:
    """On the executor, whose generator has just made these cases."""
    pairs = zip(map(facts_of, context.cases(request)), candidates, strict=True)
    return [number for facts, entries in pairs for number, entry in entries.items() if entry.admits(facts)]
