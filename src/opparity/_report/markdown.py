"""Markdown for a job summary, and for one finding as a bug report.

Users' text goes into code, where nothing is a link, a tag or a mention.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from opparity._core.result import Finding, about_differences
from opparity._core.text import printable, printable_lines, shortened
from opparity._core.vocabulary import Status
from opparity._report import facts
from opparity._store.details import RunDetails

LIMIT = 900_000
"""In bytes. GitHub drops a job summary that is over 1 MiB, and other commands may write to the same one."""
_LONGEST = 1000
_NOTES = 50
_IN_FULL = 50
"""Findings beyond these have only their line in the table, since GitHub is slow to draw many scripts."""
_VERBS = {Status.CRASH: "crashes", Status.TIMEOUT: "hangs"}


def summary(run: RunDetails) -> str:
    return within_limit(_summary(run), "`opparity report DIR` writes a page with everything.")


def _summary(run: RunDetails) -> Iterator[str]:
    result, findings = run.result, run.findings
    yield f"## opparity {result.status.upper()}: {facts.verdict(run)}"
    torch = run.header.versions.get("torch", "unknown")
    yield f"\n{code(facts.subject(run))} with torch {code(torch)}: {facts.counted(result.counts)}."
    if progress := facts.progress(run):
        yield f"\n**{progress}**"
    elif why := facts.why(run):
        yield f"\n{lines([why])}"
    if result.stale:
        yield "\n### Known failures that now pass\n"
        yield from (f"- {code(entry)}" for entry in result.stale)
    if findings:
        yield "\n### Findings"
        yield from table(("Severity", "Operator", "Check", "Dtype", "Cases", "Trigger", "Id"), map(_row, findings))
    if result.differences:
        yield f"\n### Differences\n\n{about_differences(result)}."
        rows = [(code(one.op), f"{one.cases:,}", code(one.message), code(one.id)) for one in result.differences]
        yield from table(("Operator", "Cases", "Smallest case", "Id"), rows[:_IN_FULL])
    if result.notes:
        more = [f"and {len(result.notes) - _NOTES} more"] if len(result.notes) > _NOTES else []
        yield _folded("Notes", lines([*result.notes[:_NOTES], *more]))
    yield _folded("Settings, versions and hardware", _environment(run))
    if findings:
        yield f"\n### Repros of the first {_IN_FULL}" if len(findings) > _IN_FULL else "\n### Repros"
    for finding in findings[:_IN_FULL]:
        yield f"\n#### {code(finding.op)} {code(finding.id)}\n\n{lines([finding.message])}"
        yield _folded("Script", _repro(run, finding))


def _row(finding: Finding) -> tuple[str, ...]:
    severity = f"**{finding.severity}**" + ("" if finding.status is Status.FAIL else f" ({finding.status})")
    op = code(finding.op) + (f" in {code(finding.module)}" if finding.module else "")
    return (
        severity,
        op,
        finding.check,
        code(finding.dtype),
        f"{finding.cases:,}",
        code(finding.trigger),
        code(finding.id),
    )


def _folded(title: str, body: str) -> str:
    return f"\n<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def bug_report(run: RunDetails, finding: Finding) -> str:
    verb = _VERBS.get(finding.status, f"fails the {finding.check} check")
    rows = facts.details(finding) | {"Dtype": finding.dtype}
    return "\n\n".join(
        [
            f"# {code(finding.op)} {verb} on {code(finding.target)}, {code(finding.device)}",
            "### What happens",
            lines([finding.message]),
            "\n".join(f"- {name}: {code(text)}" for name, text in rows.items() if text)
            + f"\n- Severity: {finding.severity} ({facts.MEANINGS[finding.severity]})",
            "### To reproduce",
            _repro(run, finding),
            "### Environment",
            _environment(run),
            f"Found by opparity in {facts.some(finding.cases, 'case')}, as finding {code(finding.id)}.\n",
        ]
    )


def _repro(run: RunDetails, finding: Finding) -> str:
    script = run.repro(finding)
    if finding.repro is None:
        return "It has no script. A run with `--fail-on open` writes one."
    if script is None:
        return f"{facts.NO_REPRO} Its name is {code(finding.repro.name)}."
    return "\n\n".join([fenced(script, "python"), *facts.caveats(finding)])


def _environment(run: RunDetails) -> str:
    groups = facts.environment(run.header).values()
    return lines([*(f"{name}: {value}" for group in groups for name, value in group.items()), *run.header.notes])


def code(text: object) -> str:
    plain = shortened(printable(str(text)), _LONGEST).strip()
    ticks, pad = "`" * (_longest_run(plain) + 1), " " if "`" in plain else ""
    return f"{ticks}{pad}{plain}{pad}{ticks}" if plain else ""


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{printable_lines(text).rstrip()}\n{fence}"


def lines(texts: Iterable[str]) -> str:
    return fenced("\n".join(shortened(printable(text), _LONGEST) for text in texts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """One piece for each row, so that a long table can be cut anywhere."""
    head = f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}"
    return [head, *(f"| {' | '.join(_in_cell(cell) for cell in row)} |" for row in rows)]


def within_limit(pieces: Iterable[str], rest: str, limit: int = LIMIT) -> str:
    """Pieces come most important first, and `rest` says where those that do not fit can be read."""
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece.encode()) + 1) > limit:
            kept.append(f"\nThe rest is left out, to fit a job summary. {rest}")
            break
        kept.append(piece)
    return "\n".join(kept).lstrip("\n") + "\n"


def _in_cell(cell: str) -> str:
    # Parsers disagree on whether a backslash before an escaped bar undoes the escape.
    return cell.replace("\\|", "\\ |").replace("|", "\\|")


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
