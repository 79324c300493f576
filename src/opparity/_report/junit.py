"""JUnit XML: a test for each operator. The file shows a failure or an error exactly when the run did not pass."""

from collections.abc import Sequence
from xml.etree import ElementTree as tree

from opparity._core.result import Finding, about_differences
from opparity._core.text import printable, printable_lines
from opparity._core.vocabulary import Status
from opparity._report import facts
from opparity._store.details import Row, RunDetails
from opparity._store.records import JUDGED

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(run: RunDetails) -> str:
    header, result = run.header, run.result
    group = f"opparity.{header.sweep.settings.target}.{header.sweep.settings.device}"
    root = tree.Element("testsuites", name="opparity")
    suite = _add(root, "testsuite", name=group, timestamp=header.started[:19])
    properties = _add(suite, "properties")
    for values in facts.environment(header).values():
        for name, value in values.items():
            _add(properties, "property", name=name, value=value)
    by_id = {finding.id: finding for finding in result.findings}
    for name, row in run.rows.items():
        case = _add(suite, "testcase", classname=group, name=name, time=f"{row.seconds:.3f}")
        _fill(case, run, row, [by_id[identity] for identity in row.findings])
    if not result.ok and not suite.findall("*/failure") + suite.findall("*/error"):
        case = _add(suite, "testcase", classname=group, name="the run as a whole", time="0")
        message = facts.why(run) or f"The run is {result.status}: {facts.counted(result.counts)}."
        message = "Known failures now pass." if result.status is Status.FAIL and result.stale else message
        tag, lines = ("failure", result.stale) if result.status is Status.FAIL else ("error", result.notes)
        _add(case, tag, "\n".join(lines), message=message, type=result.status)
    stale = (f"a known failure that now passes: {entry}" for entry in result.stale)
    differences = [about_differences(result), *map(str, result.differences)] if result.differences else []
    _add(suite, "system-out", "\n".join([*result.notes, *stale, *differences]))
    totals = {name: str(len(suite.findall(f"*/{tag}"))) for name, tag in _TOTALS.items()}
    seconds = sum(row.seconds for row in run.rows.values())
    for element in (root, suite):
        element.attrib |= {"tests": str(len(suite.findall("testcase"))), **totals, "time": f"{seconds:.3f}"}
    # The schema has this count only on a suite.
    del root.attrib["skipped"]
    tree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tree.tostring(root, encoding="unicode")}\n'


def _fill(case: tree.Element, run: RunDetails, row: Row, findings: Sequence[Finding]) -> None:
    """Readers differ on a test with several outcomes, so it has one."""
    counts = row.counts
    if failing := [finding for finding in findings if run.counts(finding)]:
        text = "\n\n".join(f"{finding}\n\n{run.repro(finding) or facts.NO_REPRO}" for finding in failing)
        more = f" (and {facts.some(len(failing) - 1, 'more finding')})" if len(failing) > 1 else ""
        _add(case, "failure", text, message=failing[0].message + more, type=failing[0].severity)
    elif counts[Status.ERROR]:
        _add(case, "error", message=_reason(row, Status.ERROR), type=Status.ERROR)
    elif not row.finished:
        _add(case, "skipped", message="not finished")
    elif not any(counts[status] for status in JUDGED):
        status = max((Status.UNSUPPORTED, Status.INCONCLUSIVE), key=counts.__getitem__)
        _add(case, "skipped", message=_reason(row, status) if counts else "no cases")
    elif counts[Status.KNOWN]:
        _add(case, "skipped", message=_reason(row, Status.KNOWN))
    milder = (str(finding) for finding in findings if not run.counts(finding))
    _add(case, "system-out", "\n\n".join([facts.counted(counts), *milder]))


def _reason(row: Row, status: Status) -> str:
    cell = max(row.dtypes.values(), key=lambda cell: cell.counts[status])
    return f"{status}: {cell.reason(status)}"


def _add(parent: tree.Element, tag: str, text: str = "", /, **attributes: str) -> tree.Element:
    """XML cannot hold control characters or lone surrogates, however they are escaped."""
    element = tree.SubElement(parent, tag, {name: printable(str(value)) for name, value in attributes.items()})
    element.text = printable_lines(text) or None
    return element
