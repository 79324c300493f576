"""The work of replaying a selection of goldens. It leaves the same records as a sweep."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from opparity._cases.case import Case
from opparity._checks.assess import digest
from opparity._checks.outcome import Outcome
from opparity._core import events
from opparity._core.errors import UsageError
from opparity._core.result import Result
from opparity._core.vocabulary import Check, Status
from opparity._goldens import calls, causes, folder
from opparity._goldens.examples import Example
from opparity._goldens.folder import Damaged, Loaded
from opparity._goldens.lanes import spread
from opparity._goldens.replayer import CHECKS, Replay, checks_for, fitted
from opparity._goldens.selection import Entry
from opparity._pipeline import known, plan
from opparity._pipeline.batches import batch_of
from opparity._pipeline.context import Request, RunContext, filed
from opparity._pipeline.executors import Executor
from opparity._pipeline.run_log import RunLog, RunState
from opparity._pipeline.sources import Source
from opparity._store.records import Batch, FindingRecord, Finished, Planned

_CASES_IN_A_TASK = 200
_BYTES_IN_A_TASK = 256 * 2**20


@dataclass(frozen=True)
class _Done:
    batch: Batch
    claims: tuple[FindingRecord, ...] = ()
    damage: Damaged | None = None


def run(
    entries: Sequence[Entry], shared: RunState, executors: Sequence[Executor], notes: Sequence[str]
) -> tuple[Result, list[Damaged]]:
    run_log, damaged = RunLog([entry.source.name for entry in entries], shared), []
    shared.emit(events.Planned(sum(entry.cases for entry in entries)))
    for done in spread(lambda entry, executor: _replay(entry, shared, executor), entries, executors):
        name, drawn = done.batch.subject, done.batch.drawn
        damaged += [done.damage] if done.damage else []
        run_log.write(Planned(name, drawn, notes=(str(done.damage),) * bool(done.damage)))
        run_log.write(structs.replace(done.batch, elapsed=run_log.elapsed))
        run_log.write(Finished(name, drawn, run_log.elapsed, done.claims))
        findings = tuple(claim.finding for claim in done.claims if claim.finding)
        shared.emit(events.Judged(name, drawn))
        shared.emit(events.Finished(name, dict(run_log.totals.tallies[name].counts), findings))
    return run_log.totals.result(shared.context.settings, notes), sorted(damaged, key=str)


def _replay(entry: Entry, shared: RunState, executor: Executor) -> _Done:
    began, source, context = time.monotonic(), entry.source, shared.context
    if isinstance(entry.obstacle, str):
        return _Done(
            batch_of(source.name, 0, [Outcome(Status.UNSUPPORTED, reason=entry.obstacle)] * entry.cases, set())
        )
    try:
        if entry.obstacle:
            raise entry.obstacle
        loaded = folder.load(entry.stem, entry.files)
    except Damaged as damage:
        return _Done(
            batch_of(source.name, 0, [Outcome(Status.ERROR, reason="its golden is damaged")], set()), (), damage
        )
    checks = checks_for(context.settings, context.target)
    pairs, left_out = _chosen(loaded, source, context, executor, checks)
    outcomes = [outcome for part in _parts(pairs) for outcome in executor.evaluate(_job(source, checks, part))]
    request = Request(source, checks, tuple(case for case, _ in pairs))
    outcomes, tried = known.sifted(outcomes, request, source.name, context.settings, executor)
    batch = batch_of(source.name, 0, [*outcomes, *left_out], set())
    batch = structs.replace(batch, seconds=round(time.monotonic() - began, 4), failures=None, tried=tried)

    def alone(case: Case) -> Outcome:
        return executor.evaluate(_job(source, checks, [pair for pair in pairs if pair[0] is case]))[0]

    judged = [(case, outcome) for (case, _), outcome in zip(pairs, outcomes, strict=True)]
    return _Done(batch, causes.claims(source, judged, alone, shared, executor))


def _chosen(
    loaded: Loaded, source: Source, context: RunContext, executor: Executor, checks: frozenset[Check]
) -> tuple[list[tuple[Case, Example]], list[Outcome]]:
    """The cases to run, and the outcomes of the others. What the user's own flags leave out is not a case."""
    settings, op = context.settings, source.entry
    dtypes = plan.dtypes_named(settings.dtypes) if settings.dtypes and op else None
    if op is None:
        _verify_arguments(loaded, source, executor)
    pairs: list[tuple[Case, Example]] = []
    left_out: list[Outcome] = []
    for example in loaded.examples:
        case = example.case
        if dtypes and case.dtype is not None and case.dtype not in dtypes:
            continue
        foreign = op is not None and case.form not in op.forms
        fit = "the catalog does not have this form" if foreign else fitted(case, checks, context.target, source)
        if isinstance(fit, Case):
            pairs.append((fit, example))
        else:
            status = Status.UNSUPPORTED if settings.checks is None or settings.checks >= CHECKS else None
            left_out.append(filed(Outcome(status, digest(case), reason=fit), case))
    return pairs, left_out


def _verify_arguments(loaded: Loaded, source: Source, executor: Executor) -> None:
    objects, texts = executor.call(_arguments_now, source)
    if objects != loaded.golden.objects:
        before, now = (", ".join(kinds) or "none" for kinds in (loaded.golden.objects, objects))
        cause = f"its arguments that are not data were {before}, and are now {now}"
    elif others := [text for example in loaded.examples for text in calls.texts_in(example.case) - texts]:
        cause = f"the golden would pass it the text {others[0]!r:.80}, which make_inputs() does not"
    else:
        return
    raise UsageError(f"{source.name} does not fit its golden: {cause}. Restore that argument, or record it again.")


def _arguments_now(context: RunContext, source: Source) -> tuple[list[str], set[str | bytes]]:
    subject = context.subject(source)
    assert subject.case is not None
    return calls.kinds_of(subject.objects), calls.texts_in(subject.case)


def _parts(pairs: Sequence[tuple[Case, Example]]) -> list[list[tuple[Case, Example]]]:
    parts: list[list[tuple[Case, Example]]] = []
    for pair in pairs:
        if not parts or len(parts[-1]) >= _CASES_IN_A_TASK or sum(e.size for _, e in parts[-1]) > _BYTES_IN_A_TASK:
            parts.append([])
        parts[-1].append(pair)
    return parts


def _job(source: Source, checks: frozenset[Check], pairs: Sequence[tuple[Case, Example]]) -> Replay:
    items = tuple(case for case, _ in pairs)
    return Replay(source, checks, items, scope=f"{source.name}/{len(pairs)}", examples=tuple(pairs))
