"""Progress and findings on a terminal, or as plain lines when piped."""

import itertools
from collections.abc import Mapping
from types import TracebackType
from typing import TextIO

from rich.console import Console
from rich.text import Text

from opparity._core import events
from opparity._core.progress import Bar
from opparity._core.result import Finding, Result, closing_lines
from opparity._core.text import plural, printable, printable_lines
from opparity._core.vocabulary import Severity, Status

_SEVERITY_STYLES = {
    Severity.WRONG: "bold red",
    Severity.EDGE: "bold yellow",
    Severity.IMPRECISE: "bold cyan",
    Severity.OPEN: "bold blue",
}


class Terminal:
    """A subscriber. Findings are printed as they are made, and the live bar goes to whichever stream is a terminal."""

    def __init__(self, stdout: TextIO, as_json: bool = False, endless: bool = False) -> None:
        """With `as_json`, stdout is left for the JSON. An `endless` run has no total to count towards."""
        live = Console(stderr=True)
        out = live if as_json else Console(file=stdout)
        self._out, self._bar = out, Bar(out if out.is_terminal else live, endless)

    def __enter__(self) -> "Terminal":
        self._bar.progress.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._bar.stop()

    def __call__(self, event: events.Event) -> None:
        self._bar(event)
        match event:
            case events.Unexplained(name, cases, worst):
                self._print(Text(printable(f"{name}: {plural(cases, 'failing case')} so far, such as {worst}"), "red"))
            case events.Finished(name, counts, findings, shared):
                self._print(_counted(name, counts))
                for finding in shared:
                    self._print(Text(printable(f"  fails as {finding.op} does [{finding.id}]"), "dim"))
                for finding in findings:
                    self._print(_styled(finding))

    def review(self, counts: Mapping[str, Mapping[Status, int]], result: Result) -> None:
        """A whole run at once. `counts` are by subject."""
        for text in (*itertools.starmap(_counted, counts.items()), *map(_styled, result.findings)):
            self._print(text)
        self.conclude(result)

    def conclude(self, result: Result) -> None:
        *notes, verdict = printable_lines(closing_lines(result)).splitlines()
        self._print(Text("\n".join(["", *notes]), "dim"))
        self._print(Text(verdict, "bold green" if result.ok else "bold red"))

    def _print(self, text: Text) -> None:
        self._out.print(text, soft_wrap=True)


def _counted(name: str, counts: Mapping[Status, int]) -> Text:
    shown = ", ".join(f"{counts[status]} {status}" for status in Status if counts.get(status))
    return Text.assemble((printable(name), "bold"), f": {shown or 'no cases'}")


def _styled(finding: Finding) -> Text:
    heading, _, body = printable_lines(str(finding)).partition("\n")
    return Text.assemble("\n", (heading, _SEVERITY_STYLES[finding.severity]), "\n", body, "\n")
