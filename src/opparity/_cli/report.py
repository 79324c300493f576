"""`opparity report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from opparity._cli import options
from opparity._report import json
from opparity._store.reading import open_run


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="A run folder, or the folders of its shards.")],
    as_json: options.Json = False,
) -> None:
    """Show the results of a run, finished or not. The exit status is the run's."""
    run = open_run([folder.expanduser() for folder in folders])
    if as_json:
        options.print_json(json.of_result(run.result), sys.stdout)
    else:
        from rich.console import Console

        from opparity._report.terminal import Terminal

        with options.own_stdout() as stdout:
            counts = {name: tally.counts for name, tally in run.ledger.tallies.items() if tally.drawn or tally.finished}
            Terminal(Console(file=stdout), Console(stderr=True), endless=True).review(counts, run.result)
    raise options.exit_with(run.result.status)
