"""What became of each subject's cases, by dtype and check. A running sweep has no use for this much detail."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from opparity._core.vocabulary import Check, Status
from opparity._store.records import FAILED as FAILED
from opparity._store.records import JUDGED as JUDGED
from opparity._store.records import Batch, Cell, Planned, Record

OTHER_REASONS = "other reasons"
_REASONS_KEPT = 12
"""For each status of a square. A reason may quote a shape or a value, so their number has no bound of its own."""


class Square:
    """One subject in one dtype."""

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
            reasons = self.reasons[status]
            kept = cell.reason in reasons or len(reasons) < _REASONS_KEPT
            reasons[cell.reason if kept else OTHER_REASONS] += cell.cases

    def of(self, *statuses: Status) -> int:
        return sum(self.counts[status] for status in statuses)

    def reason(self, status: Status) -> str:
        """The commonest."""
        return next((reason for reason, _ in self.reasons[status].most_common() if reason != OTHER_REASONS), "")


class Row(NamedTuple):
    """One subject, or one operator of a model."""

    squares: dict[str, Square]
    """By dtype."""
    findings: tuple[str, ...]
    """The ids of those that its failures are put down to."""
    finished: bool
    seconds: float = 0

    @property
    def counts(self) -> Counter[Status]:
        return sum((square.counts for square in self.squares.values()), Counter())


class Coverage:
    def __init__(self) -> None:
        self.squares: defaultdict[str, dict[str, Square]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        if isinstance(record, Planned) and not record.top_up:
            self.squares.pop(record.subject, None)
        elif isinstance(record, Batch):
            self.count(record.subject, record.cells)

    def count(self, subject: str, cells: Iterable[Cell]) -> None:
        squares = self.squares[subject]
        for cell in cells:
            if cell.status is not None and cell.cases > 0:
                if cell.dtype not in squares:
                    squares[cell.dtype] = Square()
                squares[cell.dtype].add(cell.status, cell)
