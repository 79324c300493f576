"""A run in the detail that reports and comparisons need, whichever command made it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opparity._core.errors import unknown
from opparity._core.measurements import MeasuredCall
from opparity._core.result import Finding, Result, fails_run
from opparity._core.vocabulary import Check, Status, rank
from opparity._store import reading
from opparity._store.model import Model
from opparity._store.records import Cell, Header
from opparity._store.tally import OTHER_REASONS

LONGEST_REPRO = 100_000
"""In bytes. A longer script is named, and not shown."""


class DtypeCounts:
    """What became of one subject's cases in one dtype."""

    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.checks: Counter[tuple[Check, Status]] = Counter()
        """A case counts under every check that was judged on it."""
        self.reasons: defaultdict[Status, Counter[str]] = defaultdict(Counter)

    def add(self, status: Status, cell: Cell) -> None:
        self.counts[status] += cell.cases
        for check in cell.checks:
            # An inconclusive case lists the checks that left no doubt.
            self.checks[check, Status.PASS if status is Status.INCONCLUSIVE else status] += cell.cases
        if cell.reason:
            self.reasons[status][cell.reason] += cell.cases

    def of(self, *statuses: Status) -> int:
        return sum(self.counts[status] for status in statuses)

    def reason(self, status: Status) -> str:
        """The commonest."""
        return next((reason for reason, _ in self.reasons[status].most_common() if reason != OTHER_REASONS), "")


class Row(NamedTuple):
    """One subject, or one operator of a model."""

    dtypes: dict[str, DtypeCounts]
    findings: tuple[str, ...]
    """The ids of those that its failures are put down to."""
    finished: bool
    seconds: float = 0

    @property
    def counts(self) -> Counter[Status]:
        return sum((one.counts for one in self.dtypes.values()), Counter())


@dataclass(frozen=True)
class RunDetails:
    folders: tuple[Path, ...]
    header: Header
    result: Result
    rows: dict[str, Row]
    keys: dict[str, str]
    """By finding id, the key of its cause, which is the same on every target and device."""
    path: tuple[MeasuredCall, ...] = ()

    @cached_property
    def findings(self) -> list[Finding]:
        """The worst first."""
        return sorted(self.result.findings, key=lambda f: (-rank(f.severity), f.status is Status.FAIL))

    def counts(self, finding: Finding) -> bool:
        """Whether it fails the run."""
        return fails_run(finding, self.header.sweep.settings.fail_on)

    def finding(self, identity: str) -> Finding:
        by_id = {finding.id: finding for finding in (*self.findings, *self.result.differences)}
        if found := by_id.get(identity.strip().strip("[]").lower()):
            return found
        raise unknown("finding", identity, by_id, "`opparity report DIR` gives each id in square brackets.")

    def repro(self, finding: Finding) -> str | None:
        """Folders are passed around, so a link in one must not get a file of the reader's into a report."""
        if finding.repro is None:
            return None
        try:
            path = finding.repro.resolve(strict=True)
            if path != finding.repro or path.suffix != ".py" or not path.is_file():
                return None
            with path.open("rb") as file:
                data = file.read(LONGEST_REPRO + 1)
        except (OSError, ValueError, RuntimeError):
            return None
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n") if 0 < len(data) <= LONGEST_REPRO else None


def open_details(places: Sequence[Path]) -> RunDetails:
    """A run folder, the folders of its shards, or what `locate` left."""
    if len(places) == 1 and (file := reading.model_file(places[0])):
        return _of_model(file.parent, reading.model_in(file))
    header, totals, result = reading.open_run(places)
    ids = {record.key: totals.finding(record.key).id for _, record in totals.records()}
    rows = {
        name: Row(
            _by_dtype(tally.cells),
            tuple(dict.fromkeys(ids[record.key] for record in tally.findings)),
            tally.finished,
            tally.seconds,
        )
        for name, tally in totals.tallies.items()
    }
    return RunDetails(tuple(places), header, result, rows, {identity: key for key, identity in ids.items()})


def _of_model(folder: Path, model: Model) -> RunDetails:
    """A finding that is not one operator's belongs to the whole model too, which is the first row."""
    found: dict[str, list[str]] = {name: [] for name in model.cells}
    for finding in model.result.findings:
        names = [finding.op] if finding.op in found else [*list(found)[:1], *finding.op.split(" + ")]
        for name in found.keys() & names:
            found[name].append(finding.id)
    rows = {name: Row(_by_dtype(model.cells[name]), tuple(ids), True) for name, ids in found.items()}
    return RunDetails((folder,), model.header, model.result, rows, {}, model.path)


def _by_dtype(cells: Iterable[Cell]) -> dict[str, DtypeCounts]:
    counts: defaultdict[str, DtypeCounts] = defaultdict(DtypeCounts)
    for cell in cells:
        if cell.status is not None and cell.cases > 0:
            counts[cell.dtype].add(cell.status, cell)
    return dict(counts)
