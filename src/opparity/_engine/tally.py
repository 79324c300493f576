"""Sums outcomes up into a result."""

from collections import Counter
from collections.abc import Iterable, Sequence

from opparity._checks.outcome import Outcome
from opparity._core.result import Finding, Result
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status, rank

_REASONS_SHOWN = 3


class Tally:
    """For one subject."""

    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.judged: set[Check] = set()
        self.reasons: Counter[tuple[Status | None, str]] = Counter()
        self.notes: dict[str, None] = {}
        self.resolution: dict[str, float] = {}
        self.signatures = 0
        self._seen: set[int] = set()

    def add(self, outcome: Outcome) -> None:
        if outcome.reason:
            self.reasons[outcome.status, outcome.reason] += 1
        if outcome.status is None:
            return
        self.counts[outcome.status] += 1
        self.judged |= outcome.judged
        self.notes |= dict.fromkeys(outcome.notes)
        self._seen.add(outcome.signature)
        self.signatures = len(self._seen)
        if outcome.resolution:
            dtype, error = outcome.resolution
            self.resolution[dtype] = max(error, self.resolution.get(dtype, 0))

    def close(self) -> None:
        self._seen = set()


def result_of(
    tallies: dict[str, Tally], findings: Sequence[Finding], settings: Settings, notes: Iterable[str]
) -> Result:
    counts = {status: sum(tally.counts[status] for tally in tallies.values()) for status in Status}
    judged = set().union(*(tally.judged for tally in tallies.values()))
    missing = sorted((settings.checks or frozenset()) - judged)
    reached = counts[Status.PASS] + counts[Status.FAIL] + counts[Status.KNOWN]
    if any(
        rank(finding.severity) >= rank(settings.fail_on) or finding.status is not Status.FAIL for finding in findings
    ):
        status = Status.FAIL
    elif counts[Status.ERROR]:
        status = Status.ERROR
    elif reached and not missing:
        status = Status.PASS
    else:
        status = Status.INCONCLUSIVE if counts[Status.INCONCLUSIVE] else Status.UNSUPPORTED
    lines = [*notes, *_settings_notes(settings), *_reasons(tallies.values(), not reached)]
    lines += sorted({note for tally in tallies.values() for note in tally.notes})
    lines += [f"no case could be judged for the {check} check" for check in missing]
    if len(tallies) > 1 and (unjudged := [name for name, tally in tallies.items() if not tally.judged]):
        lines.append(f"nothing was judged for {', '.join(unjudged[:12])}{', ...' * (len(unjudged) > 12)}")
    dtypes = dict.fromkeys(dtype for tally in tallies.values() for dtype in sorted(tally.resolution))
    return Result(
        status=status,
        findings=tuple(findings),
        counts=counts,
        signatures=sum(tally.signatures for tally in tallies.values()),
        notes=tuple(dict.fromkeys(lines)),
        resolution={dtype: max(tally.resolution.get(dtype, 0) for tally in tallies.values()) for dtype in dtypes},
    )


def _settings_notes(settings: Settings) -> list[str]:
    notes = ["oneDNN and cuDNN are switched off"] * (not settings.engines)
    if settings.rtol is not None or settings.atol is not None:
        notes.append(f"rtol={settings.rtol or 0:g} and atol={settings.atol or 0:g} replace the envelope")
    return notes


def _reasons(tallies: Iterable[Tally], with_rejected: bool) -> list[str]:
    reasons: Counter[tuple[Status | None, str]] = sum((tally.reasons for tally in tallies), Counter())
    lines = []
    for status in (Status.ERROR, Status.UNSUPPORTED, Status.INCONCLUSIVE, *[None] * with_rejected):
        ranked = sorted((-count, reason) for (kind, reason), count in reasons.items() if kind is status)
        lines += [f"{-count} {status or 'left out'}: {reason}" for count, reason in ranked[:_REASONS_SHOWN]]
    return lines
