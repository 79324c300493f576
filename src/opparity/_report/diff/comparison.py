"""Everything that `opparity diff` says, as data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from opparity._core.result import reason
from opparity._core.text import abridged
from opparity._core.vocabulary import Status
from opparity._report import facts
from opparity._report.diff.findings import Change, Fate, changes
from opparity._store import reading
from opparity._store.details import RunDetails
from opparity._store.records import JUDGED, Header

_NAMES_SHOWN = 8


class Condition(NamedTuple):
    """A setting, version or piece of hardware in which the runs differ."""

    name: str
    a: Any
    b: Any


class Shift(NamedTuple):
    """Something that happened to one operator, in these dtypes."""

    op: str
    dtypes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Comparison:
    a: RunDetails
    b: RunDetails
    differences: list[Condition]
    changes: list[Change]
    lost: list[Shift]
    gained: list[Shift]
    crashes: list[Shift]
    """New deaths of an operator that B has not finished, which are not findings yet."""
    notes: list[str]
    doubts: list[str]
    """Why an absence of regressions would not be a pass."""

    def of(self, fate: Fate) -> list[Change]:
        return [change for change in self.changes if change.fate is fate]

    @property
    def regressions(self) -> int:
        return sum(change.regression for change in self.changes) + len(self.lost) + len(self.crashes)

    @property
    def status(self) -> Status:
        return Status.FAIL if self.regressions else Status.INCONCLUSIVE if self.doubts else Status.PASS


def compare(a: RunDetails, b: RunDetails) -> Comparison:
    shared = [name for name, row in a.rows.items() if row.dtypes and name in b.rows and b.rows[name].dtypes]
    notes = [
        f"only {side} has {what}: {abridged(names, _NAMES_SHOWN)}"
        for side, one, other in (("A", a, b), ("B", b, a))
        for what, names in (("cases of", _operators_only(one, other)), ("cases in", _dtypes_only(one, other, shared)))
        if names
    ]
    if facts.progress(a):
        notes.append(f"A: {facts.progress(a)}")
    doubts = [f"B: {facts.progress(b)}"] if facts.progress(b) else []
    if b.result.status is Status.INCONCLUSIVE and not doubts and not set(b.result._gaps) <= set(a.result.notes):
        doubts.append(f"B is inconclusive: {reason(b.result)}")
    if not any(_judged(a, name) and _judged(b, name) for name in shared):
        doubts.append("no operator was judged in both runs")
    errors = [name for name, row in b.rows.items() if row.counts[Status.ERROR]]
    if errors := [name for name in errors if name not in a.rows or not a.rows[name].counts[Status.ERROR]]:
        doubts.append(f"opparity itself failed in B, and not in A, on {abridged(errors, _NAMES_SHOWN)}")
    lost, gained = list(_lost(a, b, shared)), list(_lost(b, a, shared))
    found = sorted(changes(a, b), key=lambda change: list(Fate).index(change.fate))
    return Comparison(a, b, _differences(a.header, b.header), found, lost, gained, list(_crashes(a, b)), notes, doubts)


def _lost(a: RunDetails, b: RunDetails, shared: list[str]) -> Iterator[Shift]:
    """Judged in `a`, and declined every time in `b`. An unfinished operator may yet come to a call that it takes."""
    for name in shared:
        before, after = a.rows[name].dtypes, b.rows[name].dtypes
        declined = {
            d: s for d, s in after.items() if s.of(Status.UNSUPPORTED) and not s.of(*JUDGED, Status.INCONCLUSIVE)
        }
        dtypes = tuple(dtype for dtype, cell in before.items() if dtype in declined and cell.of(*JUDGED))
        if dtypes and b.rows[name].finished:
            yield Shift(name, dtypes, declined[dtypes[0]].reason(Status.UNSUPPORTED))


def _crashes(a: RunDetails, b: RunDetails) -> Iterator[Shift]:
    for name, row in b.rows.items():
        for status in () if row.finished else (Status.CRASH, Status.TIMEOUT):
            dtypes = tuple(dtype for dtype, cell in row.dtypes.items() if cell.of(status))
            if dtypes and not (name in a.rows and a.rows[name].counts[status]):
                yield Shift(name, dtypes, f"{facts.some(row.counts[status], 'case')} ended in a {status}")


def _differences(a: Header, b: Header) -> list[Condition]:
    one, other = (
        reading.conditions(header)
        | {"python": header.versions.get("python")}
        | {f"hardware {name}": value for name, value in header.hardware.items()}
        | {f"SHA-256 of {name}": digest[:12] for name, digest in header.sweep.files.items()}
        for header in (a, b)
    )
    return [Condition(name, one.get(name), other.get(name)) for name in one | other if one.get(name) != other.get(name)]


def _operators_only(one: RunDetails, other: RunDetails) -> list[str]:
    return [
        name for name, row in one.rows.items() if row.dtypes and not (name in other.rows and other.rows[name].dtypes)
    ]


def _dtypes_only(one: RunDetails, other: RunDetails, shared: list[str]) -> list[str]:
    pairs = ((name, dtype) for name in shared for dtype in one.rows[name].dtypes)
    return [f"{dtype} of {name}" for name, dtype in pairs if dtype not in other.rows[name].dtypes]


def _judged(run: RunDetails, name: str) -> bool:
    return any(cell.of(*JUDGED) for cell in run.rows[name].dtypes.values())
