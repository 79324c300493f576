"""Tells the steps of a loop apart, so that its first ones can be left out."""

import itertools
from collections.abc import Sequence

from opparity._core.errors import UsageError
from opparity._core.text import plural
from opparity._profile.rows import Row


def after_warm_up(rows: Sequence[Row], skip: int) -> list[Row]:
    """Without the first steps, and whatever comes before them."""
    if not skip:
        return list(rows)
    starts = _starts(rows)
    if skip >= len(starts):
        raise UsageError(
            f"{plural(skip, 'step')} cannot be skipped, since {len(starts)} could be told apart. A step is one of "
            "torch.profiler's, or ends with an optimiser's step, or else starts where the first module is called again."
        )
    return list(rows[starts[skip] :])


def _starts(rows: Sequence[Row]) -> list[int]:
    marked: dict[str, int] = {}
    for position, row in enumerate(rows):
        for name in (name for name in row.layer if name.startswith("ProfilerStep#")):
            marked.setdefault(name, position)
    if marked:
        return list(marked.values())
    updates = [any(name.startswith("Optimizer.step#") for name in row.layer) for row in rows]
    if any(updates):
        return [0, *(n for n, (before, now) in enumerate(itertools.pairwise(updates), 1) if before and not now)]
    first = next((row for row in rows if row.module), None)
    keys = [(row.op, row.module, row.source, row.node) for row in rows]
    return [n for n, key in enumerate(keys) if first and key == (first.op, first.module, first.source, None)]
