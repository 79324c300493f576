"""The table and the JSON for KernelBench's problems and their solutions."""

from collections.abc import Mapping, Sequence
from typing import Any

from opparity._core import text
from opparity._core.measurements import Timing
from opparity._core.result import Result
from opparity._core.vocabulary import rank

_HEADER = ("problem", "verdict", "cases", "speed-up", "why")


def as_json(results: Mapping[str, Result], timings: Sequence[Timing]) -> list[dict[str, Any]]:
    speedups = {timing.op: timing.speedup for timing in timings}
    return [
        {
            "problem": name,
            "status": result.status,
            "counts": dict(result.counts),
            "findings": [finding.id for finding in result.findings],
            "notes": list(result.notes),
            "speedup": speedups.get(name),
        }
        for name, result in results.items()
    ]


def table(results: Mapping[str, Result], timings: Sequence[Timing]) -> str:
    speedups = {timing.op: f"{timing.speedup:.3g}x" for timing in timings if timing.speedup is not None}
    rows = ([name, r.status, str(r.cases), speedups.get(name, text.UNKNOWN), _why(r)] for name, r in results.items())
    return text.columns(_HEADER, rows, (False, False, True, True, False), None)


def _why(result: Result) -> str:
    if result.findings:
        worst = max(result.findings, key=lambda finding: rank(finding.severity))
        return f"{worst.check}, {worst.trigger} [{worst.id}]"
    return "" if result.ok else " ".join(next(iter(result.notes), "").split())[-160:]
