"""Sums outcomes up into the batches that a run records."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from opparity._cases.case import Case, dtype_name
from opparity._checks.outcome import Failure, Outcome
from opparity._core.vocabulary import Check, Status
from opparity._repro import rendering
from opparity._store.records import JUDGED, VERSION, Batch, Cell, Difference


def filed(outcome: Outcome, case: Case) -> Outcome:
    """The outcome with what the totals need to know of its case."""
    doubted = outcome.doubted
    if outcome.status in (Status.UNSUPPORTED, Status.INCONCLUSIVE) and not (outcome.judged or doubted):
        values = Check.ERRORS if case.invalid is not None else Check.LAYOUT if case.strided else Check.FORWARD
        doubted = frozenset({values, Check.GRADIENT} if case.backward else {values})
    return replace(outcome, dtype=dtype_name(case.dtype), given=case.given, doubted=doubted)


def batch_of(subject: str, start: int, outcomes: Sequence[Outcome], seen: set[int]) -> Batch:
    """Without failures or times. New signatures are added to `seen`."""
    cases = [outcome for outcome in outcomes if outcome.status is not None]
    cells = Counter(map(_cell_of, outcomes))
    differences: dict[str, Difference] = {}
    for difference in (_difference_of(outcome.difference) for outcome in cases if outcome.difference):
        differences[difference.symptom] = difference.merged(differences.get(difference.symptom))
    signatures = tuple(dict.fromkeys(outcome.signature for outcome in cases if outcome.signature not in seen))
    seen.update(signatures)
    worst = dict(sorted(outcome.resolution for outcome in cases if outcome.resolution))
    return Batch(
        subject=subject,
        start=start,
        seconds=0,
        elapsed=0,
        cells=tuple(structs.replace(cell, cases=count) for cell, count in cells.items()),
        signatures=signatures,
        notes=tuple(dict.fromkeys(note for outcome in cases for note in outcome.notes)),
        resolution={dtype: error if math.isfinite(error) else None for dtype, error in worst.items()},
        differences=tuple(differences.values()),
        overloads={
            name: case.status in JUDGED
            for case in sorted(cases, key=lambda c: c.status in JUDGED)
            for name in sorted(case.overloads)
        },
        version=VERSION,
    )


def _cell_of(outcome: Outcome) -> Cell:
    judged, doubted = tuple(sorted(outcome.judged)), tuple(sorted(outcome.doubted))
    return Cell(outcome.status, outcome.dtype, judged, outcome.reason, 1, doubted, outcome.given, outcome.empty)


def _difference_of(failure: Failure) -> Difference:
    case, mismatch = failure.ran, failure.mismatch
    return Difference(
        symptom=mismatch.symptom,
        cases=1,
        elements=sum(tensor.numel for tensor in case.tensors.values()),
        dtype=dtype_name(case.dtype),
        check=mismatch.check,
        message=mismatch.message,
        call=rendering.summary(case),
    )
