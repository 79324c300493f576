"""Everything that `opparity diff` says, as data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from opparity._core.vocabulary import Status
from opparity._core.wording import abridged
from opparity._report import facts
from opparity._report.diff.findings import Change, Fate, changes
from opparity._store import reading
from opparity._store.coverage import JUDGED
from opparity._store.records import Header
from opparity._store.survey import Survey

_NAMES_SHOWN = 8


class Difference(NamedTuple):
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
    a: Survey
    b: Survey
    differences: list[Difference]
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


def compare(a: Survey, b: Survey) -> Comparison:
    shared = [name for name, row in a.rows.items() if row.squares and name in b.rows and b.rows[name].squares]
    notes = [
        f"only {side} has {what}: {abridged(names, _NAMES_SHOWN)}"
        for side, one, other in (("A", a, b), ("B", b, a))
        for what, names in (("cases of", _operators_only(one, other)), ("cases in", _dtypes_only(one, other, shared)))
        if names
    ]
    notes += [f"A: {facts.progress(a)}"] * bool(facts.progress(a))
    doubts = [f"B: {facts.progress(b)}"] * bool(facts.progress(b))
    if not any(_judged(a, name) and _judged(b, name) for name in shared):
        doubts.append("no operator was judged in both runs")
    errors = [name for name, row in b.rows.items() if row.counts[Status.ERROR]]
    if errors := [name for name in errors if name not in a.rows or not a.rows[name].counts[Status.ERROR]]:
        doubts.append(f"opparity itself failed in B, and not in A, on {abridged(errors, _NAMES_SHOWN)}")
    lost, gained = list(_lost(a, b, shared)), list(_lost(b, a, shared))
    found = sorted(changes(a, b), key=lambda change: list(Fate).index(change.fate))
    return Comparison(a, b, _differences(a.header, b.header), found, lost, gained, list(_crashes(a, b)), notes, doubts)


def _lost(a: Survey, b: Survey, shared: list[str]) -> Iterator[Shift]:
    """Judged in `a`, and declined every time in `b`. An unfinished operator may yet come to a call that it takes."""
    for name in shared:
        before, after = a.rows[name].squares, b.rows[name].squares
        declined = {
            d: s for d, s in after.items() if s.of(Status.UNSUPPORTED) and not s.of(*JUDGED, Status.INCONCLUSIVE)
        }
        dtypes = tuple(dtype for dtype, square in before.items() if dtype in declined and square.of(*JUDGED))
        if dtypes and b.rows[name].finished:
            yield Shift(name, dtypes, declined[dtypes[0]].reason(Status.UNSUPPORTED))


def _crashes(a: Survey, b: Survey) -> Iterator[Shift]:
    for name, row in b.rows.items():
        for status in () if row.finished else (Status.CRASH, Status.TIMEOUT):
            dtypes = tuple(dtype for dtype, square in row.squares.items() if square.of(status))
            if dtypes and not (name in a.rows and a.rows[name].counts[status]):
                yield Shift(name, dtypes, f"{facts.some(row.counts[status], 'case')} ended in a {status}")


def _differences(a: Header, b: Header) -> list[Difference]:
    one, other = (
        reading.conditions(header)
        | {"python": header.versions.get("python")}
        | {f"hardware {name}": value for name, value in header.hardware.items()}
        | {f"SHA-256 of {name}": digest[:12] for name, digest in header.sweep.files.items()}
        for header in (a, b)
    )
    return [
        Difference(name, one.get(name), other.get(name)) for name in one | other if one.get(name) != other.get(name)
    ]


def _operators_only(one: Survey, other: Survey) -> list[str]:
    return [
        name for name, row in one.rows.items() if row.squares and not (name in other.rows and other.rows[name].squares)
    ]


def _dtypes_only(one: Survey, other: Survey, shared: list[str]) -> list[str]:
    pairs = ((name, dtype) for name in shared for dtype in one.rows[name].squares)
    return [f"{dtype} of {name}" for name, dtype in pairs if dtype not in other.rows[name].squares]


def _judged(run: Survey, name: str) -> bool:
    return any(square.of(*JUDGED) for square in run.rows[name].squares.values())
