"""How one case ended, as plain data that crosses between processes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from opparity._cases.case import Case, Tensor
from opparity._cases.observation import Slot
from opparity._core.measurements import Sample
from opparity._core.vocabulary import Check, Severity, Status

OUT_OF_RANGE, SINGLE_PRECISION, GIVES_NAN, DROPS_NAN = "out of range", "single precision", "gives NaN", "drops NaN"
LEFT_WIDE = "left in float32"
GENERAL_MANNERS = (SINGLE_PRECISION, LEFT_WIDE)
"""These speak of the target, whichever operator shows them."""


class Numbers(NamedTuple):
    """A vector that a proof reads."""

    name: str
    float32: str
    """Its bytes in base64."""


@dataclass(frozen=True)
class Mismatch:
    """What went wrong, and the lines of a repro that show it."""

    check: Check
    symptom: str
    """A short name for the kind of failure. Shrinking keeps it the same."""
    message: str
    proof: tuple[str, ...] = ()
    """Lines that follow the call and raise AssertionError. Without any, the call itself fails."""
    setup: tuple[str, ...] = ()
    """Lines that come before the call. `{inputs}` in either stands for the call's arguments."""
    makes_own_calls: bool = False
    """The proof calls `run` itself."""
    small: bool = False
    index: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    """The worst element, which shrinking tries to keep, and the shape of the value that holds it."""
    raises: str | None = None
    """The type of the exception, when raising it is the failure."""
    sample: Sample | None = field(default=None, repr=False)
    manner: str = ""
    """How a result is wrong, where that says more than the inputs do: one of the constants above."""
    expected: tuple[str, str] | None = None
    """The dtype and the text of a real number that should have been returned."""
    values: tuple[str, str] | None = None
    """The worst element as it came and as it should be, each as the text of a complex number."""
    slot: Slot | None = None
    """The value at fault."""
    error: str = ""
    """The exception's summary, when raising it is the failure, or the error that a process died with."""
    excess: float | None = None
    """If it is a statistic of many elements that failed, how many times its limit that is."""
    numbers: tuple[Numbers, ...] = field(default=(), repr=False)
    diagnosis: str | None = None
    needs_guards: bool = False
    """The proof reads `guards`."""

    @property
    def kind(self) -> tuple[Check, str]:
        """A wrong output is the same failure in any layout, and a death is the same with or without a gradient."""
        same = self.check is Check.LAYOUT or self.symptom in (Status.CRASH, Status.TIMEOUT)
        return Check.FORWARD if same else self.check, self.symptom


@dataclass(frozen=True)
class Failure:
    mismatch: Mismatch
    severity: Severity
    case: Case
    """As it was asked for."""
    ran: Case
    """As it was run, with its `out=` tensors and in the form that the reference accepted."""
    cotangents: dict[Slot, Tensor] = field(default_factory=dict)
    company: tuple[Case, ...] = ()
    """The other calls in the same graph."""
    random: bool = False


@dataclass(frozen=True)
class Outcome:
    status: Status | None
    """None for a draw that the reference rejected, which is not a case."""
    signature: int = 0
    judged: frozenset[Check] = frozenset()
    reason: str = ""
    """Why the case was not judged."""
    doubted: frozenset[Check] = frozenset()
    """The checks that made it inconclusive."""
    notes: tuple[str, ...] = ()
    resolution: tuple[str, float] | None = None
    failure: Failure | None = None
    difference: Failure | None = None
    """Where the subject differs in a result that PyTorch leaves open. Its symptom is the id of the rule.

    With `fail_on="open"` it is the `failure` instead.
    """
    dtype: str = ""
    """The one that the case is counted under."""
    given: bool = False
    """Whether this is the very call that the user gave, and not a variant of it."""
    empty: bool = False
    """Whether it passed without a single element to compare."""
    overloads: frozenset[str] = frozenset()
    """Those of ATen that the reference called, if the run records its coverage."""
