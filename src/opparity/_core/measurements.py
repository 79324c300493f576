"""The measurements that reports show and `diff` compares. Only `Layer` is public, in `Result.layers`."""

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
    axes: tuple[tuple[Element, ...], ...] = ()
    """For each axis, the RMS over bands of its indices. A band's position is its first index."""


@dataclass(frozen=True)
class FailureDetails:
    """How a finding's cases fail."""

    symptom: str
    sample: Sample | None = None
    call: str = ""
    """The one that was sampled. The smallest failing call often has a single element, so it may be another."""


@dataclass(frozen=True)
class MeasuredCall:
    """One operator call on the way through a model."""

    op: str
    module: str
    source: str
    dtype: str
    status: Status
    error: float | None
    """As `Sample.relative`. Infinite errors, and calls that were not measured, have None."""
    remark: str = ""
    subject_module: str | None = None
    """Set for a part of two models. `module` is then in the reference, and `error` is a relative L2 error."""
    so_far: float | None = None
    """The error that the subject has here when it runs by itself."""


@dataclass(frozen=True)
class Layer:
    """One layer of a model that is lossy on purpose. Errors are relative L2 errors of the layer's result."""

    module: str
    error: float
    """When the model runs by itself."""
    added: float
    """When the layer is fed the reference's inputs."""


@dataclass(frozen=True)
class Timing:
    """One subject's forward call under `--bench`. It has times only if the run and this call both passed."""

    op: str
    status: Status
    call: str | None = None
    subject_ns: int | None = None
    reference_ns: int | None = None
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return self.reference_ns / self.subject_ns if self.subject_ns and self.reference_ns else None
