"""Known failures, and the facts of a case that they are matched against."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from opparity._core.dtypes import spelled
from opparity._core.text import plural
from opparity._core.vocabulary import Check, Severity, Status, rank

DEATHS = (Status.CRASH.value, Status.TIMEOUT.value)
NO_DTYPE = "none"
TRAITS = (
    *("nan", "inf", "large", "small", "zero", "negative", "ties", "extreme", "empty", "mixed dtypes"),
    *("strided", "strided out", "strided gradient", "shared memory", "sharded", "fused", "invalid"),
    *("method", "inplace", "out", "twice", "second", "checkpoint", "reentrant", "frozen"),
    "after other calls",
)
"""Besides these there are `KEYWORD=VALUE`, `KEYWORD=*`, `calls OPERATOR` and `invalid: HOW`."""


@dataclass(frozen=True)
class Facts:
    """What can be said of a case without running it."""

    dtype: str
    traits: frozenset[str]
    elements: int
    """Of its largest argument."""


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which failures of a subject are meant. A field that is left empty does not narrow them."""

    check: tuple[Check, ...] = ()
    dtype: tuple[str, ...] = ()
    symptom: tuple[str, ...] = ()
    severity: Severity = Severity.WRONG
    """The worst that is covered."""
    when: tuple[str, ...] = ()
    min_elements: int = 0

    def admits(self, facts: Facts) -> bool:
        """Whether a failure of this case could be covered."""
        needed = {*self.when, "extreme"} if self.severity is Severity.EDGE else set(self.when)
        return self.has_dtype(facts.dtype) and needed <= facts.traits and facts.elements >= self.min_elements

    def covers(self, facts: Facts, check: Check, symptom: str, severity: Severity) -> bool:
        # Nothing but its own name covers a death, so that no entry hides one by accident.
        named = symptom in self.symptom or (symptom not in DEATHS and _matches(symptom, self.symptom or ["*"]))
        # An `edge` entry covers whatever fails on extreme inputs, also when those inputs do not explain the error.
        mild = self.severity is Severity.EDGE or rank(severity) <= rank(self.severity)
        if severity is Severity.EDGE:
            facts = replace(facts, traits=facts.traits | {"extreme"})
        return named and mild and self.has_check(check) and self.admits(facts)

    def has_check(self, check: Check) -> bool:
        """A wrong output is the same failure in any layout."""
        return not self.check or check in self.check or (check is Check.LAYOUT and Check.FORWARD in self.check)

    def has_dtype(self, dtype: str) -> bool:
        return not self.dtype or (dtype or NO_DTYPE) in self.dtype

    def includes(self, other: "Scope") -> bool:
        """Whether everything that `other` covers is covered by this."""
        alive = not self.symptom and not set(other.symptom) & set(DEATHS)
        return (
            all(map(self.has_check, other.check or Check))
            and all(map(self.has_dtype, other.dtype or ["*"]))
            and (alive or (bool(other.symptom) and set(other.symptom) <= set(self.symptom)))
            and self.severity in (Severity.WRONG, other.severity)
            and set(self.when) <= set(other.when)
            and self.min_elements <= other.min_elements
        )


@dataclass(frozen=True, kw_only=True)
class KnownFailure(Scope):
    op: tuple[str, ...]
    target: tuple[str, ...]
    reason: str
    device: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    """Requirements such as `torch>=2.13`, all of which must be met."""

    def names(self, subject: str) -> bool:
        return _matches(subject, self.op)

    def is_for(self, target: str, device: str) -> bool:
        devices = (device, device.partition(":")[0])
        return _matches(target.lower(), self.target) and any(_matches(one, self.device or ["*"]) for one in devices)

    def stale_line(
        self, passed: int, failed: int, dtypes: Iterable[str] | None = None, checks: Iterable[Check] | None = None
    ) -> str | None:
        """Says that its cases now pass, unless the run was limited to `dtypes` or `checks` that leave some out."""
        has_dtypes = dtypes is None or set(self.dtype) <= set(map(spelled, dtypes))
        has_checks = checks is None or set(self.check) <= set(checks)
        if failed or not (passed and has_dtypes and has_checks):
            return None
        return f"{self} [{plural(passed, 'case')} that it covers passed, and none failed]"

    def __str__(self) -> str:
        scope = [" or ".join(values) for values in (self.check, self.dtype, self.symptom) if values]
        scope += self.when if self.severity is Severity.WRONG else (self.severity, *self.when)
        if self.min_elements:
            scope.append(f"{self.min_elements} or more elements")
        details = f" ({', '.join(scope)})" if scope else ""
        return f"{', '.join(self.op)} on {', '.join(self.target)}{details}: {self.reason}"


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
