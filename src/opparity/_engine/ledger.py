"""The findings of a run, kept so that a cause which several catalog entries run into is reported once."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace

from opparity._core.result import Finding
from opparity._core.vocabulary import rank
from opparity._explain.causes import Cause


class Ledger:
    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[list[Finding], int]] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def enter(self, key: Hashable, cause: Cause, findings: list[Finding], report: Callable[[], Finding]) -> None:
        """Add `report()` to `findings`, or add the cause's cases to the finding that already has this key."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._places:
                findings.append(report())
                self._places[key] = findings, len(findings) - 1
                return
            earlier, index = self._places[key]
            severity = max(earlier[index].severity, cause.severity, key=rank)
            earlier[index] = replace(earlier[index], cases=earlier[index].cases + len(cause.members), severity=severity)
