"""Sums batches up into a result."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from opparity._core import dtypes
from opparity._core.known import KnownFailure, stale_line
from opparity._core.result import Finding, Result, fails_run
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._core.wording import abridged
from opparity._store.records import Batch, FindingRecord

_REASONS_SHOWN = 3
_REASONS_KEPT = 100
"""A reason may quote a shape or a value, so their number has no bound of its own."""


class Tally:
    """For one subject."""

    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.judged: set[Check] = set()
        self.reasons: Counter[tuple[Status | None, str]] = Counter()
        self.notes: dict[str, None] = {}
        self.resolution: dict[str, float] = {}
        self.planned = self.drawn = self.signatures = 0
        self.seconds = 0.0
        self.topped_up = self.finished = False
        self.resumable = True
        self.claims: tuple[FindingRecord, ...] = ()
        self.known_passed, self.known_failed = Counter[int](), Counter[int]()
        """By the entry's position in the settings, the cases that it covers."""
        self.known_hangs = 0

    def count(self, batch: Batch) -> None:
        for cell in batch.cells:
            if cell.reason:
                self.reasons[cell.status, cell.reason] += cell.cases
            if cell.status is not None:
                self.counts[cell.status] += cell.cases
                self.judged.update(cell.checks)
        if len(self.reasons) > 2 * _REASONS_KEPT:
            self.reasons = Counter({key: self.reasons[key] for key in _commonest(self.reasons)})
        for tried in batch.tried:
            self.known_passed[tried.entry] += tried.passed
            self.known_failed[tried.entry] += tried.failed
            self.known_hangs += tried.hung
        self.notes |= dict.fromkeys(batch.notes)
        self.drawn += batch.drawn
        self.signatures += len(batch.signatures)
        self.seconds += batch.seconds
        self.resumable &= batch.failures is not None
        for dtype, error in batch.resolution.items():
            self.resolution[dtype] = max(math.inf if error is None else error, self.resolution.get(dtype, 0))


def _commonest(reasons: Counter[tuple[Status | None, str]]) -> Iterable[tuple[Status | None, str]]:
    """Some of each status, so that a rare error is not crowded out."""
    for status in (*Status, None):
        yield from [key for key, _ in reasons.most_common() if key[0] is status][: _REASONS_KEPT // 4]


def result_of(
    tallies: Mapping[str, Tally],
    findings: Sequence[Finding],
    settings: Settings,
    notes: Iterable[str],
    elsewhere: Sequence[str] = (),
) -> Result:
    """`elsewhere` are the subjects of other shards."""
    stale = _stale(tallies, settings, elsewhere)
    counts = {status: sum(tally.counts[status] for tally in tallies.values()) for status in Status}
    judged = set().union(*(tally.judged for tally in tallies.values()))
    missing = sorted((settings.checks or frozenset()) - judged)
    reached = counts[Status.PASS] + counts[Status.FAIL] + counts[Status.KNOWN]
    if (stale and settings.fail_on_stale) or any(fails_run(finding, settings.fail_on) for finding in findings):
        status = Status.FAIL
    elif counts[Status.ERROR]:
        status = Status.ERROR
    elif not all(tally.finished for tally in tallies.values()):
        status = Status.INCONCLUSIVE
    elif reached and not missing:
        status = Status.PASS
    else:
        status = Status.INCONCLUSIVE if counts[Status.INCONCLUSIVE] else Status.UNSUPPORTED
    lines = [*notes, *_settings_notes(settings), *_reasons(tallies.values(), not reached)]
    lines += sorted({note for tally in tallies.values() for note in tally.notes})
    lines += [f"no case could be judged for the {check} check" for check in missing]
    if len(tallies) > 1 and (
        unjudged := [name for name, tally in tallies.items() if tally.finished and not tally.judged]
    ):
        lines.append(f"nothing was judged for {abridged(unjudged)}")
    if unfinished := [name for name, tally in tallies.items() if not tally.finished]:
        lines.append(f"the run is not complete: {len(unfinished)} of {len(tallies)} to go ({abridged(unfinished)})")
    measured = dict.fromkeys(dtype for tally in tallies.values() for dtype in sorted(tally.resolution))
    return Result(
        status=status,
        findings=tuple(findings),
        counts=counts,
        signatures=sum(tally.signatures for tally in tallies.values()),
        notes=tuple(dict.fromkeys(lines)),
        resolution={dtype: max(tally.resolution.get(dtype, 0) for tally in tallies.values()) for dtype in measured},
        stale=stale,
    )


def _stale(tallies: Mapping[str, Tally], settings: Settings, elsewhere: Sequence[str]) -> tuple[str, ...]:
    lines = []
    for number, entry in enumerate(settings.known):
        passed = sum(tally.known_passed[number] for tally in tallies.values())
        if not passed or any(tally.known_failed[number] for tally in tallies.values()):
            continue
        pending = [*elsewhere, *(name for name, tally in tallies.items() if not tally.finished)]
        if not any(map(entry.names, pending)) and not _is_cut_off(entry, settings):
            lines.append(stale_line(entry, passed))
    return tuple(lines)


def _is_cut_off(entry: KnownFailure, settings: Settings) -> bool:
    """Whether the run left out a dtype or a check that the entry lists, in which it may still fail."""
    return (settings.dtypes is not None and not set(entry.dtype) <= set(map(dtypes.spelled, settings.dtypes))) or (
        settings.checks is not None and not set(entry.check) <= settings.checks
    )


def _settings_notes(settings: Settings) -> list[str]:
    notes = [settings.origin] * bool(settings.origin)
    notes += ["oneDNN and cuDNN are switched off"] * (not settings.engines)
    if settings.rtol is not None or settings.atol is not None:
        notes.append(f"rtol={settings.rtol or 0:g} and atol={settings.atol or 0:g} replace the envelope")
    return notes


def _reasons(tallies: Iterable[Tally], with_rejected: bool) -> list[str]:
    reasons: Counter[tuple[Status | None, str]] = Counter()
    for tally in tallies:
        reasons.update(tally.reasons)
    lines = []
    for status in (Status.ERROR, Status.UNSUPPORTED, Status.INCONCLUSIVE, Status.KNOWN, *[None] * with_rejected):
        ranked = sorted((-count, reason) for (kind, reason), count in reasons.items() if kind is status)
        lines += [f"{-count} {status or 'left out'}: {reason}" for count, reason in ranked[:_REASONS_SHOWN]]
    return lines
