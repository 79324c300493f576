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
    JVP = "jvp"
    VMAP = "vmap"
    AUTOCAST = "autocast"
    REGISTRATION = "registration"


TRANSFORMS = frozenset({Check.JVP, Check.VMAP, Check.AUTOCAST})
"""The checks whose cases are other cases under a transform."""
FURTHER = TRANSFORMS | {Check.REGISTRATION}
"""The checks that run on generated inputs, under `vary=True`, and by name."""


class Vary(StrEnum):
    """What may differ from the user's example."""

    SIZES = "sizes"
    VALUES = "values"
    SCALARS = "scalars"
    PARAMETERS = "parameters"
    CALLS = "calls"


class Convention(StrEnum):
    """A way in which a target differs from PyTorch on purpose."""

    INDEX_DTYPE = "index_dtype"
    INTEGER_PROMOTION = "integer_promotion"
    FLUSHED_SUBNORMALS = "flushed_subnormals"
    GRADIENTS_AT_TIES = "gradients_at_ties"
    HALF_RUNNING_SUMS = "half_running_sums"
    INFERENCE_ONLY = "inference_only"


class Precision(StrEnum):
    """A lower precision that the user allows the subject to compute in."""

    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"


def rank(severity: Severity) -> int:
    return list(Severity).index(severity)
