"""The run folder's format. A change that an older reader would misread needs a new `VERSION`."""

import json
import zlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from opparity._core.known import Scope
from opparity._core.result import Finding
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Severity, Status

FORMAT, VERSION = "opparity run", 2
FAILED = (Status.FAIL, Status.CRASH, Status.TIMEOUT)
JUDGED = (Status.PASS, *FAILED, Status.KNOWN)


class Entry(Struct, frozen=True, omit_defaults=True):
    """An operator, an operator with its implementation, or a subject file."""

    name: str
    """Unique in the sweep."""
    op: str | None = None
    file: Path | None = None
    symbol: str = "fn"
    named: bool = False
    """As `Planned.named`, for a resumed run that has not come to this subject yet."""
    solution: Path | None = None
    """For a KernelBench problem."""


class Sweep(Struct, frozen=True):
    """What was asked for. All shards of a run have the same."""

    subjects: tuple[Entry, ...]
    settings: Settings
    imports: tuple[str, ...]
    timeout: float
    time: float | None
    files: dict[str, str]
    """The SHA-256 of each of the user's files, by name."""


class Shard(Struct, frozen=True):
    index: int = 1
    count: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count:
            raise ValueError(f"there is no shard {self}")

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def owns(self, position: int) -> bool:
        """Subjects are dealt out in turn, since neighbours in the catalog cost about the same."""
        return position % self.count == self.index - 1


class Header(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    started: str
    shard: Shard
    versions: dict[str, str]
    hardware: dict[str, str | int]
    notes: tuple[str, ...]
    sweep: Sweep


class Planned(Struct, frozen=True, tag_field="kind", tag="planned"):
    """Starts a subject afresh, unless it only tops up the number of cases."""

    subject: str
    cases: int
    top_up: bool = False
    notes: tuple[str, ...] = ()
    named: bool = False
    """Whether the user asked for this subject by its name, and not by a glob, a family or the whole catalog."""


class Cell(Struct, frozen=True, omit_defaults=True):
    """Cases that ended alike."""

    status: Status | None
    """None for draws that are not cases."""
    dtype: str
    checks: tuple[Check, ...]
    reason: str
    cases: int
    doubted: tuple[Check, ...] = ()
    """The checks that these cases were meant for, and left without a verdict."""
    given: bool = False
    """Whether this is the very call that the user gave."""
    empty: bool = False
    """Whether they passed without a single element to compare."""


class Difference(Struct, frozen=True):
    """The cases that differ under one rule for results that PyTorch leaves open, shown by the smallest."""

    symptom: str
    cases: int
    elements: int
    dtype: str
    check: Check
    message: str
    call: str

    def merged(self, earlier: "Difference | None") -> "Difference":
        if earlier is None:
            return self
        return structs.replace(self if self.elements < earlier.elements else earlier, cases=earlier.cases + self.cases)


class SetAside(Struct, frozen=True):
    """Failures that were counted but not kept, because many like them already are."""

    check: Check
    symptom: str
    cases: int


class Tried(Struct, frozen=True):
    """What became of the cases that a known failure covers."""

    entry: int
    """Its position in the settings."""
    passed: int
    failed: int
    hung: int


class Batch(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch"):
    """A subject's batches are recorded in order, whichever finished first."""

    subject: str
    start: int
    seconds: float
    elapsed: float
    """Since the run began, without the time for which it was stopped."""
    cells: tuple[Cell, ...]
    signatures: tuple[int, ...]
    """Those that no earlier batch had."""
    notes: tuple[str, ...] = ()
    resolution: dict[str, float | None] = {}
    """None stands for infinity."""
    set_aside: tuple[SetAside, ...] = ()
    failures: dict[str, Any] | None = {}
    """None if they were not stored, in which case resuming starts the subject again."""
    tried: tuple[Tried, ...] = ()
    differences: tuple[Difference, ...] = ()
    overloads: dict[str, bool] = {}
    """Those that the cases reached, each with whether one of them was judged. Only with `--coverage`."""
    version: int = 1
    """The format that it was written in. After a resume, that may be newer than the header's."""

    @property
    def drawn(self) -> int:
        return sum(cell.cases for cell in self.cells)


class FindingRecord(Struct, frozen=True):
    """One subject's share in a cause, which other subjects may run into too."""

    key: str
    cases: int
    severity: Severity
    finding: Finding | None
    """None if an earlier record has it."""
    scopes: tuple[Scope, ...] = ()
    """What known failures would have to say in order to cover these cases."""


class Finished(Struct, frozen=True, tag_field="kind", tag="finished"):
    subject: str
    drawn: int
    elapsed: float
    findings: tuple[FindingRecord, ...] = field(name="claims")


Record = Planned | Batch | Finished


def plain(value: Any) -> Any:
    """As it reads back from JSON."""
    builtins = msgspec.to_builtins(value, enc_hook=str, str_keys=True, order=None)
    return json.loads(json.dumps(builtins))


def typed(data: Any, kind: Any) -> Any:
    return msgspec.convert(data, kind, dec_hook=lambda kind, text: kind(text))


def sealed(value: Struct, indent: int | None = None) -> bytes:
    data = plain(value)
    separators = (",", ": " if indent else ":")
    return json.dumps(data | {"crc32": _checksum(data)}, indent=indent, separators=separators).encode() + b"\n"


def unsealed(data: Any, kind: Any) -> Any:
    """Raises ValueError with what is wrong."""
    if not isinstance(data, dict) or data.pop("crc32", None) != _checksum(data):
        raise ValueError("its checksum does not match")
    try:
        return typed(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _checksum(data: Any) -> int:
    """Of the content, so that line ends, spacing and the order of keys may change."""
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())
