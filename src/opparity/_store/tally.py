"""Sums one subject's batches up."""

import math
from collections import Counter, defaultdict

from msgspec import structs

from opparity._core.vocabulary import Status
from opparity._store.records import Batch, Cell, Difference, FindingRecord

OTHER_REASONS = "other reasons"
_REASONS_KEPT = 100
"""For each status. A reason may quote a shape or a value, so their number has no bound of its own."""


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.reasons: defaultdict[Status | None, Counter[str]] = defaultdict(Counter)
        self.differences: dict[str, Difference] = {}
        """By symptom."""
        self.notes: dict[str, None] = {}
        self.resolution: dict[str, float] = {}
        self.planned = self.drawn = self.signatures = 0
        self.seconds = 0.0
        self.topped_up = self.finished = self.named = False
        self.version = 1
        self.resumable = True
        self.findings: tuple[FindingRecord, ...] = ()
        self.known_passed, self.known_failed = Counter[int](), Counter[int]()
        """By the entry's position in the settings, the cases that it covers."""
        self.known_hangs = 0
        self.overloads: dict[str, bool] = {}
        self._cases: Counter[Cell] = Counter()

    @property
    def cells(self) -> list[Cell]:
        """The cells of all batches, with like ones joined, and without the draws that are not cases."""
        return [structs.replace(cell, cases=cases) for cell, cases in self._cases.items()]

    def count(self, batch: Batch) -> None:
        self.overloads |= {name: judged or self.overloads.get(name, False) for name, judged in batch.overloads.items()}
        for cell in batch.cells:
            reason, reasons = cell.reason, self.reasons[cell.status]
            if reason:
                reason = reason if reason in reasons or len(reasons) < _REASONS_KEPT else OTHER_REASONS
                reasons[reason] += cell.cases
            if cell.status is not None:
                self.counts[cell.status] += cell.cases
                self._cases[structs.replace(cell, reason=reason, cases=0)] += cell.cases
        for difference in batch.differences:
            self.differences[difference.symptom] = difference.merged(self.differences.get(difference.symptom))
        for tried in batch.tried:
            self.known_passed[tried.entry] += tried.passed
            self.known_failed[tried.entry] += tried.failed
            self.known_hangs += tried.hung
        self.version = max(self.version, batch.version)
        self.notes |= dict.fromkeys(batch.notes)
        self.drawn += batch.drawn
        self.signatures += len(batch.signatures)
        self.seconds += batch.seconds
        self.resumable &= batch.failures is not None
        for dtype, error in batch.resolution.items():
            self.resolution[dtype] = max(math.inf if error is None else error, self.resolution.get(dtype, 0))
