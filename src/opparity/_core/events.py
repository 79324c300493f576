"""What the engine tells its subscribers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opparity._core.result import Finding
from opparity._core.vocabulary import Status


@dataclass(frozen=True)
class Planned:
    """More cases were added to the plan."""

    cases: int


@dataclass(frozen=True)
class Judged:
    """A batch is done. `drawn` includes the draws that the reference rejected, which are not cases."""

    name: str
    drawn: int


@dataclass(frozen=True)
class Explaining:
    name: str


@dataclass(frozen=True)
class Finished:
    """Everything about one operator or subject is done."""

    name: str
    counts: Mapping[Status, int]
    findings: tuple[Finding, ...]
    shared: tuple[Finding, ...] = ()
    """Earlier findings, whose causes it has run into as well."""


@dataclass(frozen=True)
class Unexplained:
    """The run was interrupted while a subject had failures that were not findings yet."""

    name: str
    cases: int
    worst: str


Event = Planned | Judged | Explaining | Finished | Unexplained
Subscriber = Callable[[Event], None]
