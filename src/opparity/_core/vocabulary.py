"""The enumerations that appear in results."""

from enum import StrEnum


class Status(StrEnum):
    """How a case, or a whole run, ended."""

    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"
    KNOWN = "known"
    ERROR = "error"


class Severity(StrEnum):
    """How much a finding matters, mildest first."""

    OPEN = "open"
    """A difference in a result that PyTorch leaves open."""
    IMPRECISE = "imprecise"
    EDGE = "edge"
    WRONG = "wrong"


class Check(StrEnum):
    """A property that must hold."""

    FORWARD = "forward"
    GRADIENT = "gradient"
    LAYOUT = "layout"
    MUTATION = "mutation"
    ERRORS = "errors"
    RNG = "rng"
    REPEAT = "repeat"


class Precision(StrEnum):
    """A lower precision that the user allows the subject to compute in."""

    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"


def rank(severity: Severity) -> int:
    return list(Severity).index(severity)
