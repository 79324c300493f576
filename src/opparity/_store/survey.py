"""A run in the detail that reports and comparisons need, whichever command made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opparity._core.errors import unknown
from opparity._core.measurements import Stop
from opparity._core.result import Finding, Result, fails_run
from opparity._core.vocabulary import Status, rank
from opparity._store import reading
from opparity._store.coverage import Coverage, Row
from opparity._store.model import Model
from opparity._store.records import Header

LONGEST_REPRO = 100_000
"""In bytes. A longer script is named, and not shown."""


@dataclass(frozen=True)
class Survey:
    folders: tuple[Path, ...]
    header: Header
    result: Result
    rows: dict[str, Row]
    keys: dict[str, str]
    """By finding id, the key of its cause, which is the same on every target and device."""
    path: tuple[Stop, ...] = ()

    @cached_property
    def findings(self) -> list[Finding]:
        """The worst first."""
        return sorted(self.result.findings, key=lambda f: (-rank(f.severity), f.status is Status.FAIL))

    def counts(self, finding: Finding) -> bool:
        """Whether it fails the run."""
        return fails_run(finding, self.header.sweep.settings.fail_on)

    def finding(self, identity: str) -> Finding:
        by_id = {finding.id: finding for finding in self.findings}
        if found := by_id.get(identity.strip().strip("[]").lower()):
            return found
        raise unknown("finding", identity, by_id, "`opparity report DIR` gives each id in square brackets.")

    def repro(self, finding: Finding) -> str | None:
        """Folders are passed around, so a link in one must not get a file of the reader's into a report."""
        if finding.repro is None:
            return None
        try:
            path = finding.repro.resolve(strict=True)
            if path != finding.repro or path.suffix != ".py" or not path.is_file():
                return None
            with path.open("rb") as file:
                data = file.read(LONGEST_REPRO + 1)
        except (OSError, ValueError, RuntimeError):
            return None
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n") if 0 < len(data) <= LONGEST_REPRO else None


def open_survey(places: Sequence[Path]) -> Survey:
    """A run folder, the folders of its shards, or what `locate` left."""
    coverage = Coverage()
    if len(places) == 1 and (file := reading.model_file(places[0])):
        return _of_model(file.parent, reading.model_in(file), coverage)
    header, totals, result = reading.open_run(places, coverage.add)
    claims = [claim for tally in totals.tallies.values() for claim in tally.claims]
    ids = {claim.key: claim.finding.id for claim in reversed(claims) if claim.finding}
    shown = {finding.id for finding in result.findings}
    rows = {
        name: Row(
            coverage.squares[name],
            tuple(dict.fromkeys(ids[claim.key] for claim in tally.claims if ids.get(claim.key) in shown)),
            tally.finished,
            tally.seconds,
        )
        for name, tally in totals.tallies.items()
    }
    return Survey(tuple(places), header, result, rows, {identity: key for key, identity in ids.items()})


def _of_model(folder: Path, model: Model, coverage: Coverage) -> Survey:
    """A finding that is not one operator's belongs to the whole model too, which is the first row."""
    found: dict[str, list[str]] = {name: [] for name in model.cells}
    for finding in model.result.findings:
        names = [finding.op] if finding.op in found else [*list(found)[:1], *finding.op.split(" + ")]
        for name in found.keys() & names:
            found[name].append(finding.id)
    for name, cells in model.cells.items():
        coverage.count(name, cells)
    rows = {name: Row(coverage.squares[name], tuple(ids), True) for name, ids in found.items()}
    return Survey((folder,), model.header, model.result, rows, {}, model.path)
