"""`opparity diff`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from opparity._cli import options, outputs
from opparity._store import reading

_HELP = "The {} run: a run folder, a folder of its shards' folders, or those joined by commas."


def diff(
    before: Annotated[str, Argument(metavar="A", help=_HELP.format("earlier"))],
    after: Annotated[str, Argument(metavar="B", help=_HELP.format("later"))],
    markdown: outputs.Markdown = None,
    as_json: options.Json = False,
) -> None:
    """Compare two runs: new, fixed and unchanged findings, and lost support. Exits with 1 on a regression."""
    from rich.console import Console

    from opparity._report.diff import views
    from opparity._report.diff.comparison import compare
    from opparity._store.details import open_details

    sides = _folders(before), _folders(after)
    outputs.verify({} if markdown is None else {"--markdown": markdown}, as_json, [*sides[0], *sides[1]])
    comparison = compare(*map(open_details, sides))
    if as_json:
        options.print_json(views.as_json(comparison), sys.stdout)
    elif markdown != outputs.STDOUT:
        with options.own_stdout() as stdout:
            console = Console(file=stdout)
            for text in views.for_terminal(comparison):
                console.print(text, soft_wrap=True)
    if markdown is not None:
        outputs.write("--markdown", markdown, views.as_markdown(comparison))
    raise options.exit_with(comparison.status)


def _folders(text: str) -> list[Path]:
    names = [text] if os.path.lexists(text) else options.listed([text]) or [text]
    return reading.with_shards([Path(name).expanduser() for name in names])
