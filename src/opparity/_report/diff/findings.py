"""Pairs the findings of two runs. One of A's is fixed only if B looked where it was, and it was not there."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opparity._core.result import Finding
from opparity._core.vocabulary import Check, Severity, Status, rank
from opparity._store.details import DtypeCounts, RunDetails
from opparity._store.records import FAILED, JUDGED

_FAILURES_EXPECTED = 3
"""With other cases, a fault that should show fewer times than this is missed in one run of twenty or more."""


class Fate(StrEnum):
    NEW = "new"
    WORSE = "worse"
    FIXED = "fixed"
    UNVERIFIED = "unverified"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Change:
    fate: Fate
    before: Finding | None
    after: Finding | None
    remark: str = ""
    regression: bool = False

    @property
    def finding(self) -> Finding:
        finding = self.after or self.before
        assert finding is not None
        return finding


def changes(a: RunDetails, b: RunDetails) -> Iterator[Change]:
    """An id holds only while the trigger does, so the surest matches are made first and looser ones after."""
    left, right = list(a.findings), list(b.findings)
    tests: list[Callable[[Finding, Finding], bool]] = [
        lambda old, new: old.id == new.id,
        lambda old, new: old.id in a.keys and a.keys[old.id] == b.keys.get(new.id),
        lambda old, new: _alike(old, new) and old.trigger == new.trigger,
        lambda old, new: _alike(old, new) and old.dtype == new.dtype,
        _alike,
    ]
    for same in tests:
        for old in list(left):
            if new := next((new for new in right if same(old, new)), None):
                left.remove(old)
                right.remove(new)
                yield _kept(old, new, a, b)
    yield from (_arrived(new, a, b) for new in right)
    yield from (_gone(old, a, b) for old in left)


def _alike(old: Finding, new: Finding) -> bool:
    if old.op != new.op or _kind(old) != _kind(new):
        return False
    if old._evidence and new._evidence:
        return old._evidence.symptom == new._evidence.symptom
    # The earliest folders do not store symptoms.
    return old.status is not Status.FAIL or old.trigger == new.trigger


def _kind(finding: Finding) -> Hashable:
    """A death is the same whichever check met it."""
    return finding.module, finding.status, finding.status is Status.FAIL and _plain(finding.check)


def _plain(check: Check) -> Check:
    """Shrinking turns a failure of `layout` into one of `forward` where the strides do not matter."""
    return Check.FORWARD if check is Check.LAYOUT else check


def _spread(old: Finding, new: Finding, a: RunDetails, b: RunDetails) -> list[str]:
    """The dtypes that fail in this way in B, and passed in A."""
    pairs = (
        (dtype, before, after)
        for name in _subjects(new, b)
        for dtype, after in b.rows[name].dtypes.items()
        if name in a.rows and (before := a.rows[name].dtypes.get(dtype))
    )
    spread = (
        d for d, before, after in pairs if _failed(after, new) and before.of(Status.PASS) and not _failed(before, old)
    )
    return list(dict.fromkeys(spread))


def _joined(new: Finding, a: RunDetails, b: RunDetails) -> list[str]:
    """The operators that share this finding in B, and had none in A."""
    rows = {name: a.rows[name] for name in _subjects(new, b) if name in a.rows}
    return [name for name, row in rows.items() if row.finished and row.counts[Status.PASS] and not row.findings]


def _kept(old: Finding, new: Finding, a: RunDetails, b: RunDetails) -> Change:
    joined, spread = _joined(new, a, b), _spread(old, new, a, b)
    remarks = {
        f"was {old.severity}": old.severity is not new.severity,
        f"was {old.id}, {old.trigger}": old.trigger != new.trigger,
        f"the operator now fails in {', '.join(spread)}, which passed in A": spread,
        f"it now shows in {', '.join(joined)}, which passed in A": joined,
    }
    remark = "; ".join(text for text, applies in remarks.items() if applies)
    # With other cases, it may have been there all along.
    wider = bool(joined or spread) and same_cases(b, a) and b.counts(new)
    worse = rank(new.severity) > rank(old.severity) or wider
    return Change(Fate.WORSE if worse else Fate.UNCHANGED, old, new, remark, worse)


def _arrived(new: Finding, a: RunDetails, b: RunDetails) -> Change:
    names = _subjects(new, b)
    siblings = [old for old in a.findings if _alike(old, new)]
    if siblings and same_cases(a, b) and all(_failures(a, name) == _failures(b, name) for name in names):
        worst = max(siblings, key=lambda old: rank(old.severity))
        if rank(new.severity) <= rank(worst.severity):
            return Change(Fate.UNCHANGED, worst, new, f"as many cases fail as before; it was part of {worst.id}")
    by_dtype = [cell for name in names if name in a.rows and (cell := a.rows[name].dtypes.get(new.dtype))]
    remarks = []
    if any(cell.of(Status.KNOWN) for cell in by_dtype):
        remarks.append("A had known failures here")
    elif not all(name in a.rows and a.rows[name].finished for name in names):
        remarks.append("A did not run it to the end" if by_dtype else "A did not run it")
    elif not any(cell.of(*JUDGED) for cell in by_dtype):
        remarks.append(f"A judged nothing in {new.dtype}")
    if not b.counts(new):
        remarks.append("milder than B's --fail-on")
    return Change(Fate.NEW, None, new, "; ".join(remarks), b.counts(new))


def _gone(old: Finding, a: RunDetails, b: RunDetails) -> Change:
    if lenient := next(
        (one for one in b.result.differences if old.severity is Severity.OPEN and _alike(old, one)), None
    ):
        return Change(Fate.UNCHANGED, old, lenient, "it still differs, but B was not run with --fail-on open")
    doubt = next((doubt for name in _subjects(old, a) if (doubt := _doubt(old, name, a, b))), "")
    before, after = ([finding for finding in run.findings if _alike(old, finding)] for run in (a, b))
    if not doubt and after and sum(f.cases for f in after) >= sum(f.cases for f in before):
        doubt = f"no fewer cases fail in this way, so it may now be part of {after[0].id}"
    if doubt:
        return Change(Fate.UNVERIFIED, old, None, doubt)
    return Change(Fate.FIXED, old, None, "" if same_cases(a, b) else "B drew other cases; its repro would settle it")


def _doubt(old: Finding, name: str, a: RunDetails, b: RunDetails) -> str:
    """Why B cannot vouch for this subject."""
    row = b.rows.get(name)
    if row is None or not (row.finished or row.dtypes):
        return f"B did not run {name}"
    if not row.finished:
        return f"B did not finish {name}"
    failing = {dtype: checks for dtype, cell in a.rows[name].dtypes.items() if (checks := _failed(cell, old))}
    for dtype in [old.dtype] if old.dtype in failing else failing:
        before, after = a.rows[name].dtypes[dtype], row.dtypes.get(dtype)
        if after is None:
            return f"B ran no case in {dtype}"
        if doubt := _doubt_in(old, dtype, before, after, failing[dtype], same_cases(a, b)):
            return doubt
    return "" if any(row.counts[status] for status in JUDGED) else f"B judged nothing of {name}"


def _doubt_in(
    old: Finding, dtype: str, before: DtypeCounts, after: DtypeCounts, checks: Sequence[Check], same: bool
) -> str:
    scale = after.counts.total() / before.counts.total()
    expected = min(old.cases, before.of(*FAILED)) * scale
    for status in (Status.KNOWN, Status.UNSUPPORTED, Status.ERROR, Status.INCONCLUSIVE, Status.CRASH, Status.TIMEOUT):
        # The cases that failed may only have gone to another status.
        if status is not old.status and after.of(status) - before.of(status) * scale >= max(expected / 2, 0.5):
            reason = after.reason(status)
            return f"B has {after.of(status)} {status} in {dtype}" + (f": {reason}" if reason else "")
    if missing := [check for check in checks if not any(after.checks[check, status] for status in JUDGED)]:
        return f"B did not judge {missing[0]} in {dtype}"
    if expected < _FAILURES_EXPECTED and not same:
        return "B drew other cases, and too few to be sure of meeting it"
    return ""


def _failed(cell: DtypeCounts, finding: Finding) -> list[Check]:
    checks = [check for check, status in cell.checks if status is finding.status]
    return [check for check in checks if finding.status is not Status.FAIL or _plain(check) is _plain(finding.check)]


def _failures(run: RunDetails, name: str) -> dict[tuple[str, Check, Status], int]:
    by_dtype = run.rows[name].dtypes if name in run.rows else {}
    return {(dtype, *key): n for dtype, cell in by_dtype.items() for key, n in cell.checks.items() if key[1] in FAILED}


def _subjects(finding: Finding, run: RunDetails) -> list[str]:
    return [name for name, row in run.rows.items() if finding.id in row.findings]


def same_cases(a: RunDetails, b: RunDetails) -> bool:
    """Whether B was asked for at least A's cases. A time limit decides afresh how many there are."""
    one, other = a.header.sweep, b.header.sweep
    counts = one.settings.cases, other.settings.cases
    enough = counts[0] == counts[1] or (None not in counts and (counts[1] or 0) > (counts[0] or 0))
    alike = all(getattr(one.settings, name) == getattr(other.settings, name) for name in ("seed", "dtypes", "checks"))
    return alike and enough and other.time is None
