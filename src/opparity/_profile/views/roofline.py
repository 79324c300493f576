"""The geometry of the roofline picture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opparity._core import text
from opparity._profile.totals import Total

WIDTH, HEIGHT = 960, 440
LEFT, RIGHT, TOP, BOTTOM = 80, 940, 16, 390
_LABELS = 8
_LETTER, _LINE = 8, 15
"""Roughly the room that a label's character and line take."""


class Peaks(NamedTuple):
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    origin: str = ""


class Point(NamedTuple):
    x: float
    y: float
    radius: float
    total: Total


class Label(NamedTuple):
    x: float
    y: float
    text: str


class Roofline(NamedTuple):
    points: list[Point]
    labels: list[Label]
    roof: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Axis:
    """Whole decades around the values, from `start` to `end` in the picture."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        self._least = math.floor(math.log10(min(values)) - 0.05)
        self._most = math.ceil(math.log10(max(values)) + 0.05)
        self._start, self._end = start, end
        self.low, self.high = 10.0**self._least, 10.0**self._most

    def __call__(self, value: float) -> float:
        part = (math.log10(value) - self._least) / (self._most - self._least)
        return round(self._start + part * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [(self(10.0**power), text.amount(10.0**power)) for power in range(self._least, self._most + 1)]


def draw(groups: Sequence[Total], peaks: Peaks) -> Roofline | None:
    """`groups` come longest first. None if none of them has both FLOPs and bytes."""
    placed = [(t.intensity, t.flops_per_s, t) for t in groups if t.intensity and t.flops_per_s]
    if not placed:
        return None
    compute, memory = peaks.flops_per_s, peaks.bytes_per_s
    ridge = [compute / memory] if compute and memory else []
    x = _Axis([intensity for intensity, _, _ in placed] + ridge, LEFT, RIGHT)

    def roof(intensity: float) -> float:
        return min(compute or math.inf, (memory or math.inf) * intensity)

    corners = [(intensity, roof(intensity)) for intensity in (x.low, *ridge, x.high)] if compute or memory else []
    y = _Axis([rate for _, rate, _ in placed] + [rate for _, rate in corners], BOTTOM, TOP)
    longest = max(total.ns for _, _, total in placed)
    points = [Point(x(i), y(rate), round(3 + 11 * math.sqrt(t.ns / longest), 1), t) for i, rate, t in placed]
    return Roofline(points, _labels(points), [(x(i), y(rate)) for i, rate in corners], x.ticks(), y.ticks())


def _labels(points: Sequence[Point]) -> list[Label]:
    """For the longest operators, where there is room."""
    labels: list[Label] = []
    for point in points[:_LABELS]:
        name = text.shortened((point.total.op or "").removeprefix("aten::"), 36)
        room = _LETTER * len(name)
        left = point.x + point.radius + 4
        left = left if left + room < RIGHT else point.x - point.radius - 4 - room
        beside = [other for other in labels if other.x < left + room and left < other.x + _LETTER * len(other.text)]
        under = [other for other in points[:_LABELS] if left - other.radius < other.x < left + room + other.radius]
        for height in (point.y + 4 + _LINE * step for step in (0, -1, 1)):
            clear = all(abs(other.y + 4 - height) >= other.radius + _LINE / 2 for other in under)
            if clear and all(abs(other.y - height) >= _LINE - 0.1 for other in beside):
                labels.append(Label(round(left, 1), round(height, 1), name))
                break
    return labels
