"""Turns the tallies of a run into its result. It passes only if what the user asked about was judged."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from opparity._core import dtypes
from opparity._core.measurements import FailureDetails
from opparity._core.result import Finding, Result, fails_run
from opparity._core.settings import Settings
from opparity._core.text import abridged, percent
from opparity._core.vocabulary import Check, Severity, Status
from opparity._store.records import JUDGED, Cell, Difference
from opparity._store.tally import Tally

_REASONS_SHOWN = 3
Tallies = Mapping[str, Tally]


def result_of(
    tallies: Tallies,
    findings: Sequence[Finding],
    settings: Settings,
    notes: Iterable[str],
    elsewhere: Sequence[str] = (),
) -> Result:
    """`elsewhere` are the subjects of other shards."""
    stale = tuple(_stale(tallies, settings, elsewhere))
    counts = {status: sum(tally.counts[status] for tally in tallies.values()) for status in Status}
    finished = {name: tally for name, tally in tallies.items() if tally.finished}
    cells = [cell for tally in tallies.values() for cell in tally.cells]
    missing = _missing_checks(cells, settings)
    if {tally.version for tally in tallies.values() if tally.drawn} == {1}:
        # Format 1 does not say which cases were given or empty, so such a run keeps the status that it had.
        accepted = any(cell.status in JUDGED for cell in cells) and not missing
        gaps = missing
    else:
        accepted = any(cell.status in JUDGED and not _is_rejection(cell, settings) for cell in cells)
        gaps = [*(gap for name, tally in finished.items() for gap in _subject_gaps(name, tally, settings)), *missing]
        gaps += _run_gaps(tallies, cells, settings, is_whole=not elsewhere)
        if gaps and gaps == missing and _lacks_checks(tallies, cells, settings):
            accepted = False
    unfinished = [name for name in tallies if name not in finished]
    if unfinished:
        gaps = [f"the run is not complete: {len(unfinished)} of {len(tallies)} to go ({abridged(unfinished)})"]

    too_late = settings.time_limit is not None and not any(counts.values())
    if (stale and settings.fail_on_stale) or any(fails_run(finding, settings.fail_on) for finding in findings):
        status = Status.FAIL
    elif counts[Status.ERROR]:
        status = Status.ERROR
    elif not (accepted or unfinished or counts[Status.INCONCLUSIVE] or too_late):
        status = Status.UNSUPPORTED
    else:
        status = Status.PASS if accepted and not gaps else Status.INCONCLUSIVE

    lines = [*notes, *_settings_notes(settings), *_reasons(tallies.values(), with_rejected=not accepted)]
    lines += sorted({note for tally in tallies.values() for note in tally.notes})
    idle = [name for name, tally in finished.items() if not tally.named and not _vouching(tally.cells, settings)]
    if idle and len(tallies) > 1:
        lines.append(f"nothing was judged for {abridged(idle)}")
    measured = dict.fromkeys(dtype for tally in tallies.values() for dtype in sorted(tally.resolution))
    return Result(
        status=status,
        findings=tuple(findings),
        differences=tuple(
            _as_finding(name, difference, settings)
            for name, tally in tallies.items()
            for _, difference in sorted(tally.differences.items())
        ),
        counts=counts,
        signatures=sum(tally.signatures for tally in tallies.values()),
        notes=tuple(dict.fromkeys([*lines, *gaps])),
        resolution={dtype: max(tally.resolution.get(dtype, 0) for tally in tallies.values()) for dtype in measured},
        stale=stale,
        _gaps=tuple(gaps) if status in (Status.INCONCLUSIVE, Status.UNSUPPORTED) else (),
    )


def _is_rejection(cell: Cell, settings: Settings) -> bool:
    """Whether these are invalid calls, which a subject that declines everything rejects too."""
    return cell.checks == (Check.ERRORS,) and settings.checks != {Check.ERRORS}


def _vouching(cells: Iterable[Cell], settings: Settings) -> list[Cell]:
    """The cells whose verdict says something about the subject's values."""
    return [cell for cell in cells if cell.status in JUDGED and not cell.empty and not _is_rejection(cell, settings)]


def _judged_checks(cells: Iterable[Cell]) -> set[Check]:
    return {check for cell in cells if not cell.empty for check in cell.checks}


def _missing_checks(cells: Iterable[Cell], settings: Settings) -> list[str]:
    missing = (settings.checks or frozenset()) - _judged_checks(cells)
    return [f"no case could be judged for the {check} check" for check in sorted(missing)]


def _lacks_checks(tallies: Tallies, cells: Collection[Cell], settings: Settings) -> bool:
    """Whether the unjudged checks do not apply to these subjects at all, none of which the user named."""
    tried = {check for cell in cells for check in (*cell.checks, *cell.doubted)}
    return not _has_named(tallies, cells) and tried & (settings.checks or frozenset()) <= _judged_checks(cells)


def _has_named(tallies: Tallies, cells: Iterable[Cell]) -> bool:
    return any(tally.named for tally in tallies.values()) or any(cell.given for cell in cells)


def _subject_gaps(name: str, tally: Tally, settings: Settings) -> Iterator[str]:
    """What went unjudged of a subject that the user named, or gave inputs for."""
    given = [cell for cell in tally.cells if cell.given]
    vouching = _vouching(tally.cells, settings)
    if given and not _vouching(given, settings):
        yield f"the given call of {name} was not judged ({_why(given)})"
    elif tally.named and not vouching:
        yield f"nothing was judged for {name} ({_why(tally.cells)})"
    elif given or tally.named:
        for dtype in sorted(_named_dtypes(settings) - {cell.dtype for cell in vouching}):
            if cells := [cell for cell in tally.cells if cell.dtype == dtype]:
                yield f"nothing was judged for {name} in {dtype} ({_why(cells)})"
        wanted = set(settings.checks or ())
        if given and any(c.status is Status.INCONCLUSIVE and Check.GRADIENT in c.doubted for c in tally.cells):
            wanted.add(Check.GRADIENT)
        for check in sorted(wanted - _judged_checks(tally.cells)):
            if cells := [cell for cell in tally.cells if check in (*cell.doubted, *cell.checks)]:
                yield f"the {check} check of {name} was not judged ({_why(cells)})"


def _run_gaps(tallies: Tallies, cells: Collection[Cell], settings: Settings, is_whole: bool) -> Iterator[str]:
    """What no subject was judged on, unless the gaps of the subjects say so already."""
    vouching = _vouching(cells, settings)
    if not vouching:
        if not _has_named(tallies, cells):
            yield f"nothing was judged ({_why(cells)})"
        return
    asked, drawn = _named_dtypes(settings), {cell.dtype for cell in cells}
    by_name = {cell.dtype for tally in tallies.values() if tally.named for cell in tally.cells}
    if any(cell.given for cell in cells):
        # Given inputs have their own dtypes, and a settings file's list is for operators.
        is_required = not asked & drawn
    else:
        # A case is counted under its first floating tensor, else its first, which for `where` on integers is the mask.
        is_required = bool(by_name) and drawn <= asked - {"bool"}
    for dtype in sorted(asked - by_name - {cell.dtype for cell in vouching}):
        if dtype in drawn or (is_required and is_whole):
            yield f"nothing was judged in {dtype} ({_why([cell for cell in cells if cell.dtype == dtype])})"


def _named_dtypes(settings: Settings) -> set[str]:
    return set(map(dtypes.spelled, settings.dtypes or ()))


def _why(cells: Collection[Cell]) -> str:
    """Says on one line why these cases vouch for nothing."""
    causes = [cell.reason for cell in sorted(cells, key=lambda cell: -cell.cases) if cell.reason][:1]
    if any(cell.empty for cell in cells):
        causes.append("what passed had no elements to compare")
    return " ".join("; ".join(causes).split()) or "no valid call was run"


def _as_finding(subject: str, difference: Difference, settings: Settings) -> Finding:
    identity = repr((subject, settings.target, settings.device, difference.symptom))
    return Finding(
        id=hashlib.sha256(identity.encode()).hexdigest()[:8],
        op=subject,
        target=settings.target,
        device=settings.device,
        dtype=difference.dtype,
        check=difference.check,
        status=Status.FAIL,
        severity=Severity.OPEN,
        message=difference.message,
        trigger=f"only where the result is {difference.symptom}",
        repro=None,
        repro_confirmed=False,
        call=difference.call,
        cases=difference.cases,
        _evidence=FailureDetails(difference.symptom),
    )


def _stale(tallies: Tallies, settings: Settings, elsewhere: Sequence[str]) -> Iterator[str]:
    """An entry may yet fail for a subject that is unfinished, or in another shard."""
    pending = [*elsewhere, *(name for name, tally in tallies.items() if not tally.finished)]
    for number, entry in enumerate(settings.known):
        passed = sum(tally.known_passed[number] for tally in tallies.values())
        failed = sum(tally.known_failed[number] for tally in tallies.values())
        line = entry.stale_line(passed, failed, settings.dtypes, settings.checks)
        if line and not any(map(entry.names, pending)):
            yield line


def _settings_notes(settings: Settings) -> list[str]:
    notes = [settings.origin] if settings.origin else []
    if not settings.engines:
        notes.append("oneDNN and cuDNN are switched off")
    if settings.rtol is not None or settings.atol is not None:
        notes.append(f"rtol={settings.rtol or 0:g} and atol={settings.atol or 0:g} replace the envelope")
    if settings.budget is not None:
        notes.append(f"a budget of {percent(settings.budget)} on each result replaces the envelope")
    return notes


def _reasons(tallies: Collection[Tally], with_rejected: bool) -> Iterator[str]:
    statuses = (Status.ERROR, Status.UNSUPPORTED, Status.INCONCLUSIVE, Status.KNOWN)
    for status in (*statuses, None) if with_rejected else statuses:
        reasons: Counter[str] = Counter()
        for tally in tallies:
            reasons.update(tally.reasons[status])
        ranked = sorted(reasons, key=lambda reason: (-reasons[reason], reason))
        yield from (f"{reasons[reason]} {status or 'left out'}: {reason}" for reason in ranked[:_REASONS_SHOWN])
