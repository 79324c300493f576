"""Sums outcomes up into the batches that a run records."""

import math
from collections import Counter
from collections.abc import Sequence

from opparity._checks.outcome import Outcome
from opparity._store import tally
from opparity._store.records import Batch, Cell
from opparity._store.tally import result_of

__all__ = ["Tally", "batch_of", "result_of"]


class Tally(tally.Tally):
    """For work outside a sweep, which is counted as it comes and never resumed."""

    def __init__(self) -> None:
        super().__init__()
        self.finished = True
        self._seen: set[int] = set()

    def add(self, outcome: Outcome) -> None:
        self.count(batch_of("", self.drawn, [outcome], self._seen))


def batch_of(subject: str, start: int, outcomes: Sequence[Outcome], seen: set[int]) -> Batch:
    """Without failures or times. New signatures are added to `seen`."""
    cases = [outcome for outcome in outcomes if outcome.status is not None]
    cells = Counter((o.status, o.dtype, o.judged, o.reason) for o in outcomes)
    signatures = tuple(dict.fromkeys(outcome.signature for outcome in cases if outcome.signature not in seen))
    seen.update(signatures)
    worst = dict(sorted(outcome.resolution for outcome in cases if outcome.resolution))
    return Batch(
        subject=subject,
        start=start,
        seconds=0,
        elapsed=0,
        cells=tuple(Cell(s, dtype, tuple(sorted(checks)), why, n) for (s, dtype, checks, why), n in cells.items()),
        signatures=signatures,
        notes=tuple(dict.fromkeys(note for outcome in cases for note in outcome.notes)),
        resolution={dtype: error if math.isfinite(error) else None for dtype, error in worst.items()},
    )
