"""JUnit XML: a test for each operator. The file shows a failure or an error exactly when the run did not pass."""

from collections.abc import Sequence
from xml.etree import ElementTree as tree

from opparity._core.result import Finding
from opparity._core.text import printable, printable_lines
from opparity._core.vocabulary import Status
from opparity._report import facts
from opparity._store.coverage import JUDGED, Row
from opparity._store.survey import Survey

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(survey: Survey) -> str:
    header, result = survey.header, survey.result
    group = f"opparity.{header.sweep.settings.target}.{header.sweep.settings.device}"
    root = tree.Element("testsuites", name="opparity")
    suite = _add(root, "testsuite", name=group, timestamp=header.started[:19])
    properties = _add(suite, "properties")
    for values in facts.environment(header).values():
        for name, value in values.items():
            _add(properties, "property", name=name, value=value)
    by_id = {finding.id: finding for finding in result.findings}
    for name, row in survey.rows.items():
        case = _add(suite, "testcase", classname=group, name=name, time=f"{row.seconds:.3f}")
        _fill(case, survey, row, [by_id[identity] for identity in row.findings])
    if not result.ok and not suite.findall("*/failure") + suite.findall("*/error"):
        case = _add(suite, "testcase", classname=group, name="the run as a whole", time="0")
        message = facts.progress(survey) or f"The run is {result.status}: {facts.counted(result.counts)}."
        message = "Known failures now pass." if result.status is Status.FAIL and result.stale else message
        tag, lines = ("failure", result.stale) if result.status is Status.FAIL else ("error", result.notes)
        _add(case, tag, "\n".join(lines), message=message, type=result.status)
    stale = (f"a known failure that now passes: {entry}" for entry in result.stale)
    _add(suite, "system-out", "\n".join([*result.notes, *stale]))
    totals = {name: str(len(suite.findall(f"*/{tag}"))) for name, tag in _TOTALS.items()}
    seconds = sum(row.seconds for row in survey.rows.values())
    for element in (root, suite):
        element.attrib |= {"tests": str(len(suite.findall("testcase"))), **totals, "time": f"{seconds:.3f}"}
    tree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tree.tostring(root, encoding="unicode")}\n'


def _fill(case: tree.Element, survey: Survey, row: Row, findings: Sequence[Finding]) -> None:
    """Readers differ on a test with several outcomes, so it has one."""
    counts = row.counts
    if failing := [finding for finding in findings if survey.counts(finding)]:
        text = "\n\n".join(f"{finding}\n\n{survey.repro(finding) or facts.NO_REPRO}" for finding in failing)
        more = f" (and {facts.some(len(failing) - 1, 'more finding')})" * (len(failing) > 1)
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
    milder = (str(finding) for finding in findings if not survey.counts(finding))
    _add(case, "system-out", "\n\n".join([facts.counted(counts), *milder]))


def _reason(row: Row, status: Status) -> str:
    square = max(row.squares.values(), key=lambda square: square.counts[status])
    return f"{status}: {square.reason(status)}"


def _add(parent: tree.Element, tag: str, text: str = "", /, **attributes: str) -> tree.Element:
    """XML cannot hold control characters or lone surrogates, however they are escaped."""
    element = tree.SubElement(parent, tag, {name: printable(str(value)) for name, value in attributes.items()})
    element.text = printable_lines(text) or None
    return element
