"""Adds records up. A live run, a resumed one and a folder that is read all get their result here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opparity._core.result import Finding, Result
from opparity._core.settings import Settings
from opparity._core.vocabulary import rank
from opparity._store.records import Batch, FindingRecord, Finished, Planned, Record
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
                tally.finished, tally.findings, self.elapsed = True, record.findings, record.elapsed
                position = self._positions[record.subject]
                for share in record.findings:
                    if share.finding:
                        self._holders[share.key] = min(position, self._holders.get(share.key, position))
                    elif share.key not in self._holders:
                        raise ValueError(f"a finding that {record.subject} shares is missing before it")
            case _:
                raise ValueError(f"results of {record.subject} are missing or repeated before it")

    def is_reported(self, key: str, before: str | None = None) -> bool:
        """Whether the cause has a finding: from any subject, or from one that comes `before` this one."""
        return key in self._holders and (before is None or self._holders[key] < self._positions[before])

    def finding(self, key: str) -> Finding:
        """That of the first subject, so far, to run into the cause."""
        records = list(self.tallies.values())[self._holders[key]].findings
        return next(record.finding for record in records if record.key == key and record.finding)

    def records(self) -> list[tuple[str, FindingRecord]]:
        """Each subject's shares in causes, in the order of the sweep."""
        return [(name, record) for name, tally in self.tallies.items() for record in tally.findings]

    def overloads(self) -> dict[str, bool]:
        """Those that the run reached, each with whether a case that made the call was judged."""
        pairs = (pair for tally in self.tallies.values() for pair in tally.overloads.items())
        return dict(sorted(pairs, key=lambda pair: pair[1]))

    def by_subject(self, settings: Settings) -> dict[str, Result]:
        """The result that each subject would have had alone, if no two share a finding."""
        return {
            name: result_of({name: tally}, [each.finding for each in tally.findings if each.finding], settings, ())
            for name, tally in self.tallies.items()
        }

    def result(self, settings: Settings, notes: Iterable[str], elsewhere: Sequence[str] = ()) -> Result:
        """`elsewhere` are the subjects of other shards."""
        findings: dict[str, Finding] = {}
        for name, record in self.records():
            finding = findings.get(record.key) or replace(self.finding(record.key), cases=0)
            is_own = self._holders[record.key] == self._positions[name] or name in (finding.op, *finding.also)
            findings[record.key] = replace(
                finding,
                cases=finding.cases + record.cases,
                severity=max(finding.severity, record.severity, key=rank),
                also=finding.also if is_own else (*finding.also, name),
            )
        return result_of(self.tallies, list(findings.values()), settings, notes, elsewhere)
