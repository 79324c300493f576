"""`opparity report`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from opparity._cli import options, outputs
from opparity._core.errors import UsageError
from opparity._core.files import replace_file
from opparity._report import json

if TYPE_CHECKING:
    from opparity._store.details import RunDetails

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
    from opparity._store.details import open_details
    from opparity._store.reading import with_shards

    named = [folder.expanduser() for folder in folders]
    folders = with_shards(named)
    if finding is not None and as_json and markdown is None:
        raise UsageError("--finding prints Markdown, so with --json it needs --markdown FILE.")
    markdown = outputs.STDOUT if markdown is None and finding is not None else markdown
    flags = {"--html": html, "--junit": junit, "--markdown": markdown}
    wanted = {flag: name for flag, name in flags.items() if name is not None}
    outputs.verify(wanted, as_json, folders)
    run = open_details(folders)
    texts = {flag: _rendered(flag, run, finding) for flag in wanted}
    if as_json:
        options.print_json(json.of_result(run.result), sys.stdout)
    elif outputs.STDOUT not in wanted.values():
        _print(run)
    for flag, name in wanted.items():
        outputs.write(flag, name, texts[flag])
    if not (wanted or as_json):
        _leave_page(run, (named[0] if named[0].is_dir() else named[0].parent) / PAGE)
    raise options.exit_with(run.result.status)


def _rendered(flag: str, run: "RunDetails", finding: str | None = None) -> str:
    from opparity._report import html, junit, markdown

    if flag == "--markdown":
        return markdown.summary(run) if finding is None else markdown.bug_report(run, run.finding(finding))
    return html.render(run) if flag == "--html" else junit.render(run)


def _print(run: "RunDetails") -> None:
    from opparity._report.terminal import Terminal

    with options.own_stdout() as stdout:
        counts = {name: row.counts for name, row in run.rows.items() if row.dtypes or row.finished}
        Terminal(stdout).review(counts, run.result)


def _leave_page(run: "RunDetails", path: Path) -> None:
    """Nobody named this file, so it replaces only a page of ours, follows no link, and may fail."""
    from opparity._core.document import MARK

    try:
        if os.path.lexists(path) and not (path.is_file() and MARK.encode() in _start_of(path)):
            raise FileExistsError(None, "it exists, and opparity did not write it")
        replace_file(path, _rendered("--html", run).encode(errors="backslashreplace"))
    except OSError as error:
        print(f"opparity: {path} was not written: {error.strerror}. --html FILE puts it elsewhere.", file=sys.stderr)
    else:
        with options.own_stdout() as stdout:
            print(f"report: {path.absolute()}", file=stdout)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(400)
