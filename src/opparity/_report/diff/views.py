"""A comparison for the terminal, as JSON and as Markdown."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from opparity._core.text import printable
from opparity._core.vocabulary import Status
from opparity._report import facts, json
from opparity._report.diff.comparison import Comparison, Shift
from opparity._report.diff.findings import Change, Fate
from opparity._report.markdown import code, lines, table, within_limit
from opparity._store.details import RunDetails

VERSION = 1
_TITLES = {
    Fate.NEW: "New",
    Fate.WORSE: "Worse",
    Fate.FIXED: "Fixed",
    Fate.UNVERIFIED: "Gone, but not shown to be fixed",
    Fate.UNCHANGED: "Unchanged",
}
_STYLES = {Fate.NEW: "bold red", Fate.WORSE: "bold red", Fate.FIXED: "bold green", Fate.UNVERIFIED: "bold yellow"}


def as_json(comparison: Comparison) -> dict[str, Any]:
    def side(run: RunDetails) -> dict[str, Any]:
        return {"folders": list(map(str, run.folders)), "status": run.result.status, "cases": run.result.cases}

    def entry(change: Change) -> dict[str, Any]:
        rest = {"regression": change.regression, "remark": change.remark}
        before = json.of_finding(change.before) if change.before and change.after else None
        return json.of_finding(change.finding) | rest | {"before": before}

    def pairs(shifts: list[Shift]) -> list[dict[str, str]]:
        return [{"op": op, "dtype": dtype, "reason": reason} for op, dtypes, reason in shifts for dtype in dtypes]

    c = comparison
    return {
        "version": VERSION,
        "status": c.status,
        "regressions": c.regressions,
        "a": side(c.a),
        "b": side(c.b),
        "differences": [difference._asdict() for difference in c.differences],
        **{fate.value: [entry(change) for change in c.of(fate)] for fate in Fate},
        "lost_support": pairs(c.lost),
        "gained_support": pairs(c.gained),
        "pending_crashes": pairs(c.crashes),
        "notes": [*c.notes, *c.doubts],
    }


def for_terminal(comparison: Comparison) -> Iterator[Text]:
    """The regressions come last, where the eye is when the command ends."""
    c = comparison
    for side, run in (("A", c.a), ("B", c.b)):
        yield Text.assemble((side, "bold"), printable(f"  {_described(run)}"))
    if c.differences:
        yield Text("\nWhat differs", "bold")
    yield from (Text(printable(f"  {name}: {a} -> {b}")) for name, a, b in _spelled(c))
    for fate in reversed(Fate):
        if found := c.of(fate):
            yield Text(f"\n{_TITLES[fate]} ({len(found)})", _STYLES.get(fate, "bold"))
        yield from (Text(printable(line)) for change in found for line in _lines(change))
    for title, shifts in _shifts(c).items():
        yield Text(f"\n{title} ({len(shifts)})", "bold green" if shifts is c.gained else "bold red")
        yield from (Text(printable(f"  {op} in {', '.join(dtypes)}: {reason}")) for op, dtypes, reason in shifts)
    yield Text("\n".join(["", *(printable(f"note: {note}") for note in (*c.notes, *c.doubts))]), "dim")
    yield Text(_verdict(c), "bold green" if c.status is Status.PASS else "bold red")


def _lines(change: Change) -> list[str]:
    finding = change.finding
    place = f" in {finding.module}" if finding.module else ""
    heading = f"  {finding.severity.upper()} {finding.op}{place}: {_what(change)}, {_cases(change)} [{finding.id}]"
    body = [finding.trigger]
    if change.fate in (Fate.NEW, Fate.WORSE):
        body = [finding.message, finding.trigger, f"repro {finding.repro}"]
    return [heading, *(f"    {line}" for line in (*body, change.remark) if line)]


def as_markdown(comparison: Comparison) -> str:
    return within_limit(_pieces(comparison), "`opparity diff A B --json` gives everything.")


def _pieces(c: Comparison) -> Iterator[str]:
    yield f"## opparity diff {_verdict(c)}\n"
    yield from (f"- {side}: {code(_described(run))}" for side, run in (("A", c.a), ("B", c.b)))
    if c.differences:
        rows = ([code(text) for text in texts] for texts in _spelled(c))
        yield from table(("What differs", "A", "B"), rows)
    if c.notes or c.doubts:
        yield f"\n{lines([*c.doubts, *c.notes])}"
    for fate in Fate:
        if found := c.of(fate):
            yield f"\n### {_TITLES[fate]} ({len(found)})"
            yield from table(("Severity", "Operator", "Check", "Cases", "Trigger", "Id", "Remark"), map(_row, found))
        for title, shifts in _shifts(c).items() if fate is Fate.WORSE else ():
            yield f"\n### {title} ({len(shifts)})"
            rows = ([code(op), code(", ".join(dtypes)), code(reason)] for op, dtypes, reason in shifts)
            yield from table(("Operator", "Dtypes", "Reason"), rows)


def _row(change: Change) -> list[str]:
    finding = change.finding
    op = code(finding.op) + (f" in {code(finding.module)}" if finding.module else "")
    texts = map(code, (finding.trigger, finding.id, change.remark))
    return [finding.severity, op, _what(change), _cases(change), *texts]


def _spelled(c: Comparison) -> Iterator[tuple[str, str, str]]:
    for name, a, b in c.differences:
        before, after = facts.spelled(a), facts.spelled(b)
        yield name, before, f"{after}, not the same" if before == after else after


def _shifts(c: Comparison) -> dict[str, list[Shift]]:
    gained = "Gained support, with A's reason for declining"
    named = {gained: c.gained, "Lost support": c.lost, "New crashes in unfinished operators": c.crashes}
    return {title: shifts for title, shifts in named.items() if shifts}


def _what(change: Change) -> str:
    return change.finding.check if change.finding.status is Status.FAIL else change.finding.status


def _cases(change: Change) -> str:
    cases = facts.some(change.finding.cases, "case")
    moved = change.before and change.before.cases != change.finding.cases
    return f"{change.before.cases:,} to {cases}" if change.before and moved else cases


def _described(run: RunDetails) -> str:
    return f"{', '.join(map(str, run.folders))}: {facts.subject(run)}; {facts.verdict(run)}"


def _verdict(c: Comparison) -> str:
    counts = [
        f"{len(c.of(fate))} {fate}" for fate in Fate if c.of(fate) or fate in (Fate.NEW, Fate.FIXED, Fate.UNCHANGED)
    ]
    if c.lost:
        counts.append(f"{len(c.lost)} with lost support")
    return f"{c.status.upper()}: {facts.some(c.regressions, 'regression')} ({', '.join(counts)})"
