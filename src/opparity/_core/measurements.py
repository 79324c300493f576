"""The measurements behind a finding, which reports plot and `diff` compares. None of it is public."""

from dataclasses import dataclass
from typing import NamedTuple

from opparity._core.vocabulary import Status


class Element(NamedTuple):
    """None stands for an infinity or a NaN, which JSON cannot hold."""

    position: int
    """In the flattened value."""
    size: float | None
    """Of the expected value."""
    error: float | None
    allowed: float | None
    wrong: bool


@dataclass(frozen=True)
class Sample:
    """A bounded number of one value's elements, with the worst among them."""

    elements: int
    wrong: int
    relative: float | None
    """The largest error of any element, over the largest expected value."""
    points: tuple[Element, ...]


@dataclass(frozen=True)
class Evidence:
    symptom: str
    sample: Sample | None = None
    call: str = ""
    """The one that was sampled. The smallest failing call often has a single element, so it may be another."""


@dataclass(frozen=True)
class Stop:
    """One operator call on the way through a model."""

    op: str
    module: str
    source: str
    dtype: str
    status: Status
    error: float | None
    """As `Sample.relative`. Infinite errors, and calls that were not measured, have None."""
    remark: str = ""
