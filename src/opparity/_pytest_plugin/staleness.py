"""Known failures that now pass. One entry may span many tests and workers, so this is settled when all have run."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import pytest

from opparity._core.known import KnownFailure
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._store import records
from opparity._store.totals import RunTotals


class Row(TypedDict):
    """One check's experience of one entry, in the plain data that xdist can send."""

    key: str
    entry: dict[str, Any]
    passed: int
    failed: int
    dtypes: list[str]
    checks: list[str]
    """The dtypes and checks that it reached."""
    fails: bool
    """Whether a stale entry fails the session."""


def rows_of(totals: RunTotals, settings: Settings, fails: bool) -> Iterator[Row]:
    ((name, tally),) = totals.tallies.items()
    for number, entry in enumerate(settings.known):
        if entry.names(name):
            yield Row(
                key=repr((entry, settings.target, settings.device)),
                entry=records.plain(entry),
                passed=tally.known_passed[number],
                failed=tally.known_failed[number],
                dtypes=list(settings.dtypes or entry.dtype),
                checks=list(map(str, settings.checks or entry.check)),
                fails=fails,
            )


class Summary:
    def __init__(self) -> None:
        self._rows: dict[str, list[Row]] = {}
        self._stale: list[str] = []
        self._fails = False

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows.setdefault(row["key"], []).append(row)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A session that was cut short may not have reached the test in which an entry fails.
        if session.shouldstop or session.shouldfail or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return
        for rows in self._rows.values():
            passed, failed = sum(row["passed"] for row in rows), sum(row["failed"] for row in rows)
            dtypes = [dtype for row in rows for dtype in row["dtypes"]]
            checks = [Check(check) for row in rows for check in row["checks"]]
            if line := records.typed(rows[0]["entry"], KnownFailure).stale_line(passed, failed, dtypes, checks):
                self._stale.append(line)
                self._fails |= rows[0]["fails"]
        if self._fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._stale:
            heading = f"opparity: stale known failures{', which fail the session' if self._fails else ''}"
            terminalreporter.section(heading, red=self._fails, yellow=not self._fails)
            for line in sorted(self._stale):
                terminalreporter.write_line(line)
