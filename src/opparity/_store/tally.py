"""Sums one subject's batches up."""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from opparity._core.vocabulary import Status
from opparity._store.records import Batch, Cell, Difference, FindingRecord

_REASONS_KEPT = 100
"""A reason may quote a shape or a value, so their number has no bound of its own."""


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self._cells: dict[Cell, Cell] = {}
        self.differences: dict[str, Difference] = {}
        """By symptom."""
        self.reasons: Counter[tuple[Status | None, str]] = Counter()
        self.notes: dict[str, None] = {}
        self.resolution: dict[str, float] = {}
        self.planned = self.drawn = self.signatures = 0
        self.seconds = 0.0
        self.topped_up = self.finished = self.named = False
        self.version = 1
        self.resumable = True
        self.claims: tuple[FindingRecord, ...] = ()
        self.known_passed, self.known_failed = Counter[int](), Counter[int]()
        """By the entry's position in the settings, the cases that it covers."""
        self.known_hangs = 0

    @property
    def cells(self) -> list[Cell]:
        """The first cell of each kind, whatever its reason and its number of cases."""
        return list(self._cells.values())

    def count(self, batch: Batch) -> None:
        for cell in batch.cells:
            if cell.reason:
                self.reasons[cell.status, cell.reason] += cell.cases
            if cell.status is not None:
                self.counts[cell.status] += cell.cases
                self._cells.setdefault(structs.replace(cell, reason="", cases=0), cell)
        for difference in batch.differences:
            self.differences[difference.symptom] = difference.merged(self.differences.get(difference.symptom))
        self.version = max(self.version, batch.version)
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
