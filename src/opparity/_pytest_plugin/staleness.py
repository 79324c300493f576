"""Known failures that now pass. One entry may span many tests and workers, so this is settled when all have run."""

from collections.abc import Iterable
from typing import Any, TypedDict

import pytest

from opparity._core.known import stale_line


class Row(TypedDict):
    """One check's experience of one entry, in the plain data that xdist can send."""

    key: str
    text: str
    passed: int
    failed: int
    listed: list[str]
    """The entry's dtypes and checks."""
    reached: list[str]
    """Those of them that the check did not leave out."""
    fails: bool
    """Whether a stale entry fails the session."""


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
            passed, reached = sum(row["passed"] for row in rows), {name for row in rows for name in row["reached"]}
            if passed and not any(row["failed"] for row in rows) and reached >= set(rows[0]["listed"]):
                self._stale.append(stale_line(rows[0]["text"], passed))
                self._fails |= rows[0]["fails"]
        if self._fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._stale:
            heading = "opparity: stale known failures" + ", which fail the session" * self._fails
            terminalreporter.section(heading, red=self._fails, yellow=not self._fails)
            for line in sorted(self._stale):
                terminalreporter.write_line(line)
