"""The JSON half of a golden. A change that an older reader would misread needs a new `VERSION`.

It does not mirror `Case`, which may change. Text that reaches a repro or a terminal is held to a pattern here.
"""

import hashlib
import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

FORMAT, VERSION = "opparity golden", 3

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=64)]
Word = Annotated[str, Meta(pattern=r"\A\w{1,200}\Z")]
Name = Annotated[str, Meta(pattern=r"\A[\w.:/ -]{1,500}\Z")]
Text = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{0,1000}\Z")]
Key = Annotated[str, Meta(pattern=r"\A([0-9a-f]{16})?\Z")]
"""A tensor in the safetensors file. One without elements has the empty key."""
Kind = Literal["output", "input", "gradient", "second"]
Estimate = Literal["first", "rough", "full", "range_error", "drift"]


class _Record(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Array(_Record, frozen=True):
    data: Key
    dtype: Word
    shape: Sizes


class Input(Array, frozen=True, kw_only=True):
    strides: Sizes
    offset: Count
    extent: Count
    """The number of elements in its storage. Those that belong to no tensor hold poison."""
    layout: Word = "contiguous"
    storage: Count | None = None
    requires_grad: bool = False
    written: bool = False


class Arguments(_Record, frozen=True):
    """As the case codec writes them, with `{"tensor": n}` for the n-th of the call's tensors."""

    args: list[Any] = []
    kwargs: dict[Text, Any] = {}


class Step(Arguments, frozen=True, kw_only=True):
    op: Name


class Construction(Arguments, frozen=True, kw_only=True):
    training: bool


class Call(Arguments, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    tensors: list[Input] = []
    state: dict[Name, Count] = {}
    construction: Construction | None = None
    steps: list[Step] | None = None
    returns: tuple[Count, ...] = ()
    form: Literal["function", "method", "inplace", "out"] = "function"
    out_layout: Word = "contiguous"
    producer: Literal["neg", "clone"] | None = None
    backward: Literal["plain", "twice", "second", "checkpoint", "reentrant"] | None = None
    cotangent_layout: Word = "contiguous"
    invalid: Text | None = None
    measure: bool = False


class Excuse(_Record, frozen=True):
    """What else a value's elements may be. A tensor that is left out is zero."""

    rule: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,60}\Z")]
    below: Key = ""
    above: Key = ""
    non_finite: Key = ""
    keeps_total: bool = False
    nans: tuple[int, int] | None = None


class Slope(_Record, frozen=True):
    """Where the recorded gradient is not the slope. The numbers are the texts of complex ones."""

    position: Sizes
    gradient: Text
    slope: Text
    uncertainty: float


class Bounds(_Record, frozen=True):
    """What a value is judged by. All tensors have its shape, and the bounds are in bfloat16 or float64."""

    oracle: Array
    envelope: dict[Estimate, Key] = {}
    """One that is left out is zero."""
    # From version 3.
    facts: tuple[Literal["accumulates", "normalises", "poles", "transforms", "reads_numbers", "attends"], ...] = ()
    excuses: tuple[Excuse, ...] = ()
    slope: Slope | None = None
    scatter: tuple[Array, Array] | None = None
    """The jittered and the legal runs behind the full envelope, each stacked along a first axis."""
    # Up to version 2.
    diverged: bool = False
    unrecorded: Key | None = None


class Value(_Record, frozen=True):
    """One thing that the reference left behind."""

    kind: Kind
    name: Text
    type: Literal["tensor", "unchanged", "numpy", "number", "plain", "object"] = "tensor"
    array: Array | None = None
    strides: Sizes | None = None
    memory: Count | None = None
    """Values with the same number share a storage."""
    plain: Any = None
    type_name: Word | None = None
    bounds: Bounds | None = None


class Cotangent(_Record, frozen=True):
    kind: Kind
    name: Text
    tensor: Input


class Doubts(_Record, frozen=True):
    """What the judge found out about the computation as a whole. From version 3, only `weakness` is written."""

    doubt: Text | None = None
    weakness: Text | None = None
    ties: bool = False
    poles: bool = False
    squares_out_of_range: bool = False
    accumulates: bool = False
    normalises: bool = False
    depth: float = 1
    # From version 2.
    window_ties: bool = False
    only_selects: bool = False
    dividend_rounding: float = 0
    transforms: bool = False


class Rejection(_Record, frozen=True):
    type: Word
    message: Text


class Random(_Record, frozen=True):
    """The state of the CPU's generator."""

    before: Array
    after: Array


class Example(_Record, frozen=True):
    call: Call
    error: Rejection | None = None
    values: list[Value] = []
    cotangents: list[Cotangent] = []
    doubts: Doubts = Doubts()
    random: Random | None = None
    storages: dict[Name, Array] = {}
    """After the call, those with gaps that the reference wrote to, by the name of a tensor in each."""
    reference_inputs: dict[Name, Array] | None = None
    """What the reference was given, when it is a module with weights of its own."""
    user_reference: bool = False
    widened: bool = False
    """The reference had to be given float64."""


class Golden(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: str = FORMAT
    version: int = VERSION
    kind: Literal["operator", "file"]
    name: Text
    revision: Count = 0
    """Of the catalog entry, which says what part of a result was stored. Version 1 has only revision 0."""
    seed: Count
    versions: dict[Word, Text]
    machine: Text
    objects: list[Text] = []
    """The types of a subject file's arguments that are not data."""
    tensors_sha256: str = ""
    cases: list[Example]


def sealed(golden: Golden) -> bytes:
    """With a case on each line, so that a diff can be read."""
    data = json.loads(json.dumps(msgspec.to_builtins(golden)))
    checksum, cases = _checksum(data), data.pop("cases")
    fields = [f" {json.dumps(name)}: {json.dumps(value)}," for name, value in (data | {"sha256": checksum}).items()]
    rows = ",\n".join(f"  {json.dumps(case, separators=(',', ':'), allow_nan=False)}" for case in cases)
    return "\n".join(["{", *fields, ' "cases": [', rows, " ]", "}\n"]).encode()


def unsealed(text: bytes) -> Golden:
    """Raises ValueError with what is wrong."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("it is not an opparity golden")
    if (version := data.get("version")) not in range(1, VERSION + 1):
        advice = "; upgrade opparity" * (isinstance(version, int) and version > VERSION)
        raise ValueError(f"it has format version {version!r:.20}, and this opparity reads up to {VERSION}{advice}")
    if data.pop("sha256", None) != _checksum(data):
        raise ValueError("its checksum does not match")
    return msgspec.convert(data, Golden)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text[:1000])


def _checksum(data: Any) -> str:
    """Of the content, so that line ends, spacing and the encoding may change."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
