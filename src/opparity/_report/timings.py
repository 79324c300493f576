"""The table and the JSON of `opparity check --bench`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from opparity._core import text
from opparity._core.measurements import Timing

_HEADER = ("op", "verdict", "subject", "reference", "speed-up", "call")


def as_json(timings: Sequence[Timing]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(timing) | {"speedup": timing.speedup} for timing in timings]


def table(timings: Sequence[Timing]) -> str:
    return text.columns(_HEADER, map(_line, timings), (False, False, True, True, True, False), None)


def _line(timing: Timing) -> list[str]:
    speedup = text.UNKNOWN if timing.speedup is None else f"{timing.speedup:.3g}x"
    times = map(text.duration, (timing.subject_ns, timing.reference_ns))
    return [timing.op, timing.status, *times, speedup, "; ".join(filter(None, (timing.call, timing.note)))]
