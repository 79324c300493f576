"""Adds records up. A live run, a resumed one and a folder that is read all get their result here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opparity._core.result import Finding, Result
from opparity._core.settings import Settings
from opparity._core.vocabulary import rank
from opparity._store.records import Batch, Finished, Planned, Record
from opparity._store.tally import Tally
from opparity._store.verdict import result_of


class RunTotals:
    """A cause that several subjects run into is the finding of the first in the sweep, whichever finished first."""

    def __init__(self, names: Iterable[str]) -> None:
        self.tallies = {name: Tally() for name in names}
        self.elapsed = 0.0
        self._positions = {name: position for position, name in enumerate(self.tallies)}
        self._holders: dict[str, int] = {}

    def add(self, record: Record) -> None:
        """Raises ValueError for a record that cannot follow the ones before it."""
        tally = self.tallies.get(record.subject)
        if tally is None or tally.finished:
            raise ValueError(f"{record.subject} {'is not part of this run' if tally is None else 'has finished'}")
        match record:
            case Planned():
                tally = self.tallies[record.subject] = tally if record.top_up else Tally()
                tally.planned += record.cases
                tally.topped_up = record.top_up
                tally.named |= record.named
                tally.notes |= dict.fromkeys(record.notes)
            case Batch() if record.start == tally.drawn:
                tally.count(record)
                self.elapsed = record.elapsed
            case Finished() if record.drawn == tally.drawn:
                tally.finished, tally.claims, self.elapsed = True, record.claims, record.elapsed
                position = self._positions[record.subject]
                for claim in record.claims:
                    if claim.finding:
                        self._holders[claim.key] = min(position, self._holders.get(claim.key, position))
                    elif claim.key not in self._holders:
                        raise ValueError(f"a finding that {record.subject} shares is missing before it")
            case _:
                raise ValueError(f"results of {record.subject} are missing or repeated before it")

    def is_reported(self, key: str, before: str | None = None) -> bool:
        """Whether the cause has a finding: from any subject, or from one that comes `before` this one."""
        return key in self._holders and (before is None or self._holders[key] < self._positions[before])

    def finding(self, key: str) -> Finding:
        """That of the first subject, so far, to run into the cause."""
        claims = list(self.tallies.values())[self._holders[key]].claims
        return next(claim.finding for claim in claims if claim.key == key and claim.finding)

    def result(self, settings: Settings, notes: Iterable[str], elsewhere: Sequence[str] = ()) -> Result:
        """`elsewhere` are the subjects of other shards."""
        claims = [claim for tally in self.tallies.values() for claim in tally.claims]
        findings: dict[str, Finding] = {}
        for claim in claims:
            if claim.finding and claim.key not in findings:
                findings[claim.key] = replace(claim.finding, cases=0)
        for name, tally in self.tallies.items():
            for claim in tally.claims:
                finding = findings[claim.key]
                severity = max(finding.severity, claim.severity, key=rank)
                also = finding.also if name in (finding.op, *finding.also) else (*finding.also, name)
                findings[claim.key] = replace(finding, cases=finding.cases + claim.cases, severity=severity, also=also)
        return result_of(self.tallies, list(findings.values()), settings, notes, elsewhere)
