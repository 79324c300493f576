"""Markdown for a job summary, and for one finding as a bug report."""

from collections.abc import Iterator

from opparity._core.result import Finding
from opparity._core.vocabulary import Status
from opparity._report import facts
from opparity._report.markup import code, fenced, lines, table, within_limit
from opparity._store.survey import Survey

_NOTES = 50
_IN_FULL = 50
"""Findings beyond these have only their line in the table, since GitHub is slow to draw many scripts."""
_VERBS = {Status.CRASH: "crashes", Status.TIMEOUT: "hangs"}


def summary(survey: Survey) -> str:
    return within_limit(_summary(survey), "`opparity report DIR` writes a page with everything.")


def _summary(survey: Survey) -> Iterator[str]:
    result, findings = survey.result, survey.findings
    yield f"## opparity {result.status.upper()}: {facts.verdict(survey)}"
    torch = survey.header.versions.get("torch", "unknown")
    yield f"\n{code(facts.subject(survey))} with torch {code(torch)}: {facts.counted(result.counts)}."
    if progress := facts.progress(survey):
        yield f"\n**{progress}**"
    if result.stale:
        yield "\n### Known failures that now pass\n"
        yield from (f"- {code(entry)}" for entry in result.stale)
    if findings:
        yield "\n### Findings"
        yield from table(("Severity", "Operator", "Check", "Dtype", "Cases", "Trigger", "Id"), map(_row, findings))
    if result.notes:
        more = [f"and {len(result.notes) - _NOTES} more"] * (len(result.notes) > _NOTES)
        yield _folded("Notes", lines([*result.notes[:_NOTES], *more]))
    yield _folded("Settings, versions and hardware", _environment(survey))
    if findings:
        yield "\n### Repros" + f" of the first {_IN_FULL}" * (len(findings) > _IN_FULL)
    for finding in findings[:_IN_FULL]:
        yield f"\n#### {code(finding.op)} {code(finding.id)}\n\n{lines([finding.message])}"
        yield _folded("Script", _repro(survey, finding))


def _row(finding: Finding) -> tuple[str, ...]:
    severity = f"**{finding.severity}**" + f" ({finding.status})" * (finding.status is not Status.FAIL)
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


def bug_report(survey: Survey, finding: Finding) -> str:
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
            _repro(survey, finding),
            "### Environment",
            _environment(survey),
            f"Found by opparity in {facts.some(finding.cases, 'case')}, as finding {code(finding.id)}.\n",
        ]
    )


def _repro(survey: Survey, finding: Finding) -> str:
    script = survey.repro(finding)
    if finding.repro is None:
        return "It has no script. A run with `--fail-on open` writes one."
    if script is None:
        return f"{facts.NO_REPRO} Its name is {code(finding.repro.name)}."
    return "\n\n".join([fenced(script, "python"), *facts.caveats(finding)])


def _environment(survey: Survey) -> str:
    groups = facts.environment(survey.header).values()
    return lines([*(f"{name}: {value}" for group in groups for name, value in group.items()), *survey.header.notes])
