"""One HTML file with no scripts and no requests: a roofline, time by module, and the table."""

from collections.abc import Sequence
from typing import NamedTuple

from opparity._core import document
from opparity._profile.rows import Direction, Row
from opparity._profile.totals import By, overall, totals
from opparity._profile.views import roofline, table

_MODULES = 30


class Bar(NamedTuple):
    name: str
    forward: int
    backward: int

    @property
    def ns(self) -> int:
        return self.forward + self.backward


def render(title: str, rows: Sequence[Row], peaks: roofline.Peaks, wall_ns: int | None = None) -> str:
    whole, operators = overall(rows), totals(rows, By.OP)
    header, body, numeric = table.cells(operators, By.OP, whole)
    return document.render(
        __package__,
        styles=["page.css"],
        scripts=[],
        title=title,
        notes=table.notes(rows, whole, wall_ns),
        peaks=peaks,
        picture=roofline.draw(operators, peaks),
        frame=roofline,
        bars=_bars(rows),
        whole=whole,
        header=header,
        body=body,
        numeric=numeric,
    )


def _bars(rows: Sequence[Row]) -> list[Bar]:
    times: dict[str, dict[Direction | None, int]] = {}
    for total in totals(rows, By.MODULE):
        times.setdefault(table.module_name(total), {})[total.direction] = total.ns
    bars = [Bar(name, ns.get(Direction.FORWARD, 0), ns.get(Direction.BACKWARD, 0)) for name, ns in times.items()]
    bars = sorted((bar for bar in bars if bar.ns), key=lambda bar: -bar.ns)
    if len(rest := bars[_MODULES:]) > 1:
        bars[_MODULES:] = [Bar(f"({len(rest)} others)", sum(b.forward for b in rest), sum(b.backward for b in rest))]
    return bars
