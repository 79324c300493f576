"""`opparity report`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from opparity._cli import options, outputs
from opparity._core.errors import UsageError
from opparity._report import json

if TYPE_CHECKING:
    from opparity._store.survey import Survey

PAGE = "report.html"


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="A run folder, or the folders of its shards.")],
    html: Annotated[str | None, Option(metavar="FILE", help=f"Write the page here, and not to DIR/{PAGE}.")] = None,
    junit: Annotated[str | None, Option(metavar="FILE", help="Write JUnit XML, with a test for each operator.")] = None,
    markdown: outputs.Markdown = None,
    finding: Annotated[
        str | None, Option(metavar="ID", help="Print this finding as a bug report, or write it to --markdown.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the results of a run, finished or not, and write them as a page. The exit status is the run's."""
    from opparity._store.reading import with_shards
    from opparity._store.survey import open_survey

    named = [folder.expanduser() for folder in folders]
    folders = with_shards(named)
    if finding is not None and as_json and markdown is None:
        raise UsageError("--finding prints Markdown, so with --json it needs --markdown FILE.")
    markdown = outputs.STDOUT if markdown is None and finding is not None else markdown
    flags = {"--html": html, "--junit": junit, "--markdown": markdown}
    wanted = {flag: name for flag, name in flags.items() if name is not None}
    outputs.verify(wanted, as_json, folders)
    survey = open_survey(folders)
    texts = {flag: _rendered(flag, survey, finding) for flag in wanted}
    if as_json:
        options.print_json(json.of_result(survey.result), sys.stdout)
    elif outputs.STDOUT not in wanted.values():
        _print(survey)
    for flag, name in wanted.items():
        outputs.write(flag, name, texts[flag])
    if not (wanted or as_json):
        _leave_page(survey, (named[0] if named[0].is_dir() else named[0].parent) / PAGE)
    raise options.exit_with(survey.result.status)


def _rendered(flag: str, survey: "Survey", finding: str | None = None) -> str:
    from opparity._report import html, junit, markdown

    if flag == "--markdown":
        return markdown.summary(survey) if finding is None else markdown.bug_report(survey, survey.finding(finding))
    return html.render(survey) if flag == "--html" else junit.render(survey)


def _print(survey: "Survey") -> None:
    from opparity._report.terminal import Terminal

    with options.own_stdout() as stdout:
        counts = {name: row.counts for name, row in survey.rows.items() if row.squares or row.finished}
        Terminal(stdout).review(counts, survey.result)


def _leave_page(survey: "Survey", path: Path) -> None:
    """Nobody named this file, so it replaces only a page of ours, follows no link, and may fail."""
    from opparity._core.document import MARK

    partial = path.with_name(f"{PAGE}.{os.getpid()}.partial")
    try:
        if os.path.lexists(path) and not (path.is_file() and MARK.encode() in _start_of(path)):
            raise FileExistsError(None, "it exists, and opparity did not write it")
        file = partial.open("xb")
        try:
            with file:
                file.write(_rendered("--html", survey).encode(errors="backslashreplace"))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        print(f"opparity: {path} was not written: {error.strerror}. --html FILE puts it elsewhere.", file=sys.stderr)
    else:
        with options.own_stdout() as stdout:
            print(f"report: {path.absolute()}", file=stdout)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(400)
