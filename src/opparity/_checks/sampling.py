"""Picks the few elements of a wrong value that a report plots. Only failures pay for it."""

import math

import numpy as np

from opparity._core.measurements import Element, Sample
from opparity._judge.comparison import Deviation

_EVENLY, _WRONG = 40, 16
"""How many are taken from the whole value, and how many more from its wrong elements."""
_BANDS, _MOST_AXES = 32, 5


def sample_of(deviation: Deviation) -> Sample:
    d, count = deviation, math.prod(deviation.shape)
    worst = int(np.ravel_multi_index(d.index, d.shape)) if d.index else 0
    with np.errstate(all="ignore"):
        if not d.elements:
            size, error = np.abs(d.expected), np.abs(d.got - d.expected)
            point = Element(worst, _short(size), _short(error), _short(d.allowed), True)
            return Sample(count, d.count, _short(error / (size or 1)), (point,))
        got, expected, errors, allowed, wrong = (tensor.numpy(force=True).ravel() for tensor in d.elements)
        if expected.dtype.kind not in "fc":
            # The judge only asks whether integers differ, and a float cannot tell large ones apart.
            errors = errors * np.abs(got.astype(float) - expected.astype(float)).clip(min=1)
            expected = expected.astype(float)
        else:
            # The judge measures an overflow from the largest finite number.
            errors = np.where(wrong & ~np.isfinite(got), np.inf, errors)
        sizes, bad = np.abs(expected), np.flatnonzero(wrong)
        relative = errors.max() / (sizes.max(where=np.isfinite(sizes), initial=0) or 1)
    positions = sorted({worst, *_spread(count, _EVENLY), *bad[_spread(len(bad), _WRONG)].tolist()})
    points = (Element(i, _short(sizes[i]), _short(errors[i]), _short(allowed[i]), bool(wrong[i])) for i in positions)
    columns = [each.reshape(d.shape) for each in (sizes, errors, allowed, wrong)]
    axes = range(len(d.shape)) if len(d.shape) <= _MOST_AXES and count > _EVENLY else ()
    return Sample(count, d.count, _short(relative), tuple(points), tuple(_bands(columns, axis) for axis in axes))


def _bands(columns: list[np.ndarray], axis: int) -> tuple[Element, ...]:
    """From the sizes, errors, allowed errors and wrong elements of the whole value."""
    shape = columns[0].shape
    starts = np.arange(0, shape[axis], -(-shape[axis] // _BANDS))
    others = tuple(other for other in range(len(shape)) if other != axis)
    counts = np.diff([*starts, shape[axis]])
    with np.errstate(all="ignore"):
        means = [np.add.reduceat(np.square(each, dtype=float).mean(others), starts) / counts for each in columns]
    rows = zip(starts.tolist(), *np.sqrt(means), strict=True)
    return tuple(Element(at, _short(size), _short(error), _short(most), bool(n)) for at, size, error, most, n in rows)


def _spread(count: int, most: int) -> list[int]:
    """With both ends, since faults like the last vector of a row."""
    return list(range(count)) if count <= most else [step * (count - 1) // (most - 1) for step in range(most)]


def _short(value: float) -> float | None:
    rounded = float(f"{value:.3g}")
    return rounded if math.isfinite(rounded) else None
