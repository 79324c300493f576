"""What a run hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opparity._core.measurements import FailureDetails, Layer
from opparity._core.text import abridged, columns, percent, plural
from opparity._core.vocabulary import Check, Severity, Status, rank

_ALSO_SHOWN = 8
_DIFFERENCES_SHOWN = 5
_GAPS_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of failure, shown by its smallest known case."""

    id: str
    op: str
    target: str
    device: str
    dtype: str
    check: Check
    status: Status
    severity: Severity
    message: str
    trigger: str
    repro: Path | None
    """None only for a difference."""
    repro_confirmed: bool
    """Whether the script was run and failed for the reported reason."""
    call: str
    """The smallest failing call, for reading."""
    cases: int
    """How many failing cases are put down to this cause."""
    module: str | None = None
    """From `locate`, the module that makes the call, as in `named_modules()`."""
    source: str | None = None
    """From `locate`, the line that makes the call, as `file:line`."""
    direction: str | None = None
    """From `locate`, `forward` or `backward`."""
    also: tuple[str, ...] = ()
    """The other operators of the run that fail in the same way, and get no finding of their own for it."""
    diagnosis: str | None = None
    """How the value is wrong, such as "2.0% too large everywhere", where one description fits its errors."""
    subject_module: str | None = None
    """From `locate` with a reference: the place in the subject, or a file's node. `module` is in the reference."""
    _evidence: FailureDetails | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        rows = ({"error": self.diagnosis} if self.diagnosis else {}) | {"call": self.call, "trigger": self.trigger}
        if self.repro:
            rows["repro"] = f"{self.repro}{'' if self.repro_confirmed else ' (not confirmed: see its first lines)'}"
        if self.also:
            rows["also"] = abridged(self.also, _ALSO_SHOWN)
        if self.module is not None:
            place = {"module": f"{self.module or 'the model itself'}, {self.direction}"}
            place |= {} if self.subject_module is None else {"subject": self.subject_module or "the model itself"}
            rows = place | {"source": str(self.source)} | rows
        cases = plural(self.cases, "case")
        heading = (
            f"{self.severity.upper()} {self.op} on {self.target}, {self.device}: {self.check}, {cases} [{self.id}]"
        )
        return "\n".join([heading, f"  {self.message}", *(f"  {name:8}{text}" for name, text in rows.items())])


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The verdict of a run. Truthy only when it passed."""

    status: Status
    findings: tuple[Finding, ...]
    counts: Mapping[Status, int]
    """Cases by status. Every status is present."""
    signatures: int = 0
    notes: tuple[str, ...] = ()
    """Why cases went unjudged, where a weaker judge was used, and the precision settings in force."""
    resolution: Mapping[str, float] = field(default_factory=dict)
    """By dtype, a relative error that would have been caught if every element of an output had it."""
    stale: tuple[str, ...] = ()
    """The known failures that were tried and did not fail."""
    differences: tuple[Finding, ...] = ()
    """Results that differ where PyTorch leaves them open. With `fail_on="open"` they are findings instead."""
    layers: tuple[Layer, ...] = ()
    """From `locate` with a reference and a budget, the error by layer."""
    _gaps: tuple[str, ...] = ()
    """The notes that say why the run is inconclusive or unsupported."""

    @property
    def ok(self) -> bool:
        return self.status is Status.PASS

    @property
    def cases(self) -> int:
        return sum(self.counts.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.findings), closing_lines(self)])

    __repr__ = __str__


def fails_run(finding: Finding, fail_on: Severity) -> bool:
    """A crash or a timeout always does."""
    return finding.status is not Status.FAIL or rank(finding.severity) >= rank(fail_on)


def about_differences(result: Result) -> str:
    """Counts the differences, and says how to get their repros."""
    cases = plural(sum(difference.cases for difference in result.differences), "case")
    return (
        f"{plural(len(result.differences), 'difference')} in {cases} where PyTorch leaves the result open; "
        'fail_on="open" (--fail-on open) makes them findings with repros'
    )


def reason(result: Result) -> str:
    """Why the run is inconclusive or unsupported, on one line. Empty for any other status."""
    more = len(result._gaps) - _GAPS_SHOWN
    return "; ".join(result._gaps[:_GAPS_SHOWN]) + (f"; and {more} more in the notes" if more > 0 else "")


def closing_lines(result: Result) -> str:
    """The differences, the notes and the verdict, without the findings."""
    shown = result.differences[:_DIFFERENCES_SHOWN]
    errors = [[layer.module, percent(layer.error), percent(layer.added)] for layer in result.layers]
    lines = [columns(["Layer", "Error", "Added"], errors, [False, True, True], None)] if errors else []
    lines += [f"open: {one.op}, {plural(one.cases, 'case')} [{one.id}]: {one.message}" for one in shown]
    if shown:
        lines.append(about_differences(result))
    lines += [f"note: {note}" for note in result.notes if note not in result._gaps[:_GAPS_SHOWN]]
    lines += [f"stale: a known failure that now passes: {entry}" for entry in result.stale]
    if result.ok and result.resolution:
        caught = ", ".join(f"{error:.2g} in {dtype}" for dtype, error in result.resolution.items())
        lines.append(f"would have caught a relative error of {caught}")
    counts = ", ".join(f"{count} {status}" for status, count in result.counts.items() if count) or "none run"
    findings, cases = plural(len(result.findings), "finding"), plural(result.cases, "case")
    verdict = f"{result.status.upper()}: {findings} in {cases} ({counts})"
    return "\n".join([*lines, f"{verdict}: {reason(result)}" if result._gaps else verdict])
