"""The wording that the page, the Markdown and the JUnit file share."""

import os
from collections.abc import Mapping
from typing import Any

from opparity._core.result import Finding, reason
from opparity._core.settings import Settings
from opparity._core.vocabulary import Severity, Status
from opparity._store import reading, records
from opparity._store.details import RunDetails
from opparity._store.records import Header

MEANINGS = {
    Severity.WRONG: "a gross error that extreme inputs do not explain",
    Severity.EDGE: "only because inputs are extreme, non-finite or invalid",
    Severity.IMPRECISE: "beyond rounding, but small beside the output",
    Severity.OPEN: "where PyTorch leaves the result open",
}
NO_REPRO = "The script is missing from the run folder, or too long to show."
_ALWAYS = ("target", "device", "seed")
_DEFAULTS = records.plain(Settings())


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else f'{noun}s'}"


def counted(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts.get(status)) or "no cases"


def subject(run: RunDetails) -> str:
    """Such as `acosh, neg on inductor, cpu`."""
    sweep = run.header.sweep
    names = [entry.name for entry in sweep.subjects]
    what = ", ".join(names) if 0 < len(names) <= 3 else some(len(names), "operator")
    return f"{what} on {sweep.settings.target}, {sweep.settings.device}"


def verdict(run: RunDetails) -> str:
    result = run.result
    return f"{some(len(result.findings), 'finding')} in {some(result.cases, 'case')}"


def progress(run: RunDetails) -> str:
    """Empty for a run that is complete."""
    left = sum(not row.finished for row in run.rows.values())
    text = f"The run is not complete: {left:,} of {len(run.rows):,} to go. Failures become findings as each ends."
    return text if left else ""


def why(run: RunDetails) -> str:
    """Says why a run is not complete, or judged too little to pass. Empty for any other."""
    result = run.result
    return progress(run) or (f"The run is {result.status}: {reason(result)}." if result._gaps else "")


def settings(header: Header) -> dict[str, str]:
    """Those that are not at their defaults, and a few that are always worth saying."""
    given = {name: value for name, value in reading.conditions(header).items() if name not in header.versions}
    return {name: spelled(v) for name, v in given.items() if name in _ALWAYS or (v != _DEFAULTS.get(name) and v != [])}


def environment(header: Header) -> dict[str, dict[str, str]]:
    hardware = {name: str(value) for name, value in header.hardware.items()}
    return {"Settings": settings(header), "Versions": header.versions, "Hardware": hardware}


def spelled(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"{len(value)} listed"
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def details(finding: Finding) -> dict[str, str]:
    rows = {"Diagnosis": finding.diagnosis} if finding.diagnosis else {}
    rows |= {"Trigger": finding.trigger, "Smallest call": finding.call}
    if finding.also:
        rows["Also in"] = ", ".join(finding.also)
    if finding.module is None:
        return rows
    return {
        "Module": f"{finding.module or 'the model itself'}, {finding.direction}",
        "In the subject": "" if finding.subject_module is None else finding.subject_module or "the model itself",
        "Source": finding.source or "",
    } | rows


def caveats(finding: Finding) -> list[str]:
    """What someone who copies the repro must know."""
    lines = []
    if not finding.repro_confirmed:
        lines.append("When it was written, this script was not confirmed to fail: see its first lines.")
    if finding.repro and os.path.lexists(finding.repro.parent / f"{finding.repro.stem}.bin"):
        lines.append("It reads its values from the .bin file of the same name, which must go with it.")
    return lines
