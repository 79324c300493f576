"""`opparity known`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opparity._cli import options
from opparity._core.config import loading, writing
from opparity._core.errors import UsageError
from opparity._core.text import plural
from opparity._store import reading
from opparity._store.records import FindingRecord, Finished
from opparity._store.totals import RunTotals


def known(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="A run folder, its shards, or that of `locate`.")],
    write: Annotated[
        bool, Option("--write", help="Add the entries to the settings file, and do not print them.")
    ] = False,
    reason: Annotated[
        str | None, Option(metavar="TEXT", help="Why they are accepted. By default, each entry quotes its finding.")
    ] = None,
    config: options.ConfigFile = None,
) -> None:
    """Print the known failures that would cover a run's findings, or add them to the settings file."""
    from opparity._store.proposals import entries_for

    if reason is not None and not reason.strip():
        raise UsageError("--reason is empty. Say why the failures are accepted, or leave it out.")
    header, totals, result = _opened(reading.with_shards([folder.expanduser() for folder in folders]))
    path = config and config.expanduser()
    is_new = path is not None and not path.exists() and path.name != loading.PYPROJECT and write
    file = loading.Config(path) if is_new else loading.choose(path, disabled=False)
    reason = reason and " ".join(reason.split())
    entries = entries_for(totals, header.sweep.settings, header.versions, reason, file.known)

    tallies = totals.tallies.values()
    if unfinished := sum(not tally.finished for tally in tallies):
        _say(f"{unfinished} of the run's {len(tallies)} subjects have not finished, so they get no entries.")
    if any(not claim.scopes for tally in tallies for claim in tally.findings):
        _say("An earlier opparity wrote this folder, so the entries cover only the dtype and check of each finding.")
    if not entries:
        _say(f"{file.path} already covers every finding." if result.findings else "The run has no findings.")
    elif write:
        path = file.path or Path(loading.NAME).absolute()
        added = writing.add(path, entries, file.table)
        _say(f"Added {plural(len(added), 'known failure')} to {path}.")
    else:
        sys.stdout.buffer.write(writing.as_toml(entries, file.table).encode())


def _opened(folders: list[Path]) -> reading.Run:
    """What `locate` or `check --from` left reads as a run whose subjects are the operators at fault."""
    if len(folders) > 1 or (file := reading.model_file(folders[0])) is None:
        return reading.open_run(folders)
    model = reading.model_in(file)
    records: dict[str, list[FindingRecord]] = {}
    for finding in model.result.findings:
        record = FindingRecord(finding.id, finding.cases, finding.severity, finding, model.scopes.get(finding.id, ()))
        records.setdefault(finding.op, []).append(record)
    totals = RunTotals(records)
    for name, own in records.items():
        totals.add(Finished(name, 0, 0, tuple(own)))
    return reading.Run(model.header, totals, model.result)


def _say(message: str) -> None:
    print(message, file=sys.stderr)
