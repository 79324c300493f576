"""The JSON that `--json` prints."""

import dataclasses
from typing import Any

from opparity._core.result import Finding, Result

VERSION = 1


def of_result(result: Result) -> dict[str, Any]:
    return {
        "version": VERSION,
        "status": result.status,
        "cases": result.cases,
        "signatures": result.signatures,
        "counts": dict(result.counts),
        "findings": [of_finding(finding) for finding in result.findings],
        "differences": [of_finding(difference) for difference in result.differences],
        "notes": list(result.notes),
        "resolution": {dtype: error for dtype, error in result.resolution.items() if error < float("inf")},
        "stale": list(result.stale),
        "layers": [dataclasses.asdict(layer) for layer in result.layers],
    }


def of_finding(finding: Finding) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(finding) if not field.name.startswith("_"))
    return {name: getattr(finding, name) for name in names} | {"repro": finding.repro and str(finding.repro)}
