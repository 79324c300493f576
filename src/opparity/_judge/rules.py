"""The reasons for which a wrong element is not blamed. Their ids are stored in goldens and shown to users."""

from typing import NamedTuple


class Rule(NamedTuple):
    text: str
    open: bool = False
    """PyTorch leaves the result open, so the difference is shown. Any other rule makes its case inconclusive."""
    non_finite: bool = False
    """It may excuse a NaN or an infinity where eager's result is finite and right."""
    selects: bool = False
    """It picks other elements of the inputs, so it may excuse a NaN or an infinity if they hold one."""
    if_eager_is_off: bool = False
    """It counts only at elements that eager gets wrong too, or when eager is the subject."""


def _open(text: str, non_finite: bool = False) -> Rule:
    return Rule(text, open=True, non_finite=non_finite)


RULES = {
    "ties": _open("PyTorch does not define which of several tied elements is picked"),
    "nan-operand": _open("PyTorch does not define this operator's result for such a non-finite operand", True),
    "nan-order": _open("NaN has no defined place in an order", True),
    "infinite-operand": _open("at an infinity, PyTorch's kernel and the operator's definition disagree", True),
    "non-finite-spread": _open("where a non-finite input spreads to depends on the algorithm", True),
    "overflow-order": _open("whether a sum or product leaves the range depends on the order of its terms", True),
    "early-overflow": _open("the operator may overflow a little before its result does"),
    "floored-quotient": _open("PyTorch does not define the floor of a quotient that is out of range"),
    "zero-to-negative-power": _open("PyTorch does not define a negative power of the integer 0"),
    "integer-overflow": _open("PyTorch does not define a least common multiple that its dtype cannot hold"),
    "clamped-probability": _open("PyTorch does not define a cross entropy's gradient at a probability of 0 or 1"),
    "causal-scale": _open("PyTorch's fused attention scales its causal mask, so a scale of 0 or less gives NaN"),
    "fractional-window": Rule(
        "in half precision, rounding decides where a fractional window starts", open=True, selects=True
    ),
    "no-derivative": _open("there is no derivative where the inputs or outputs are not finite, or at a jump", True),
    "range": Rule("an intermediate overflows or underflows, in eager too", if_eager_is_off=True),
    "flushed-subnormal": Rule("an intermediate of the reference is subnormal, and may be flushed to zero"),
    "other-course": Rule("rounding decides the course of the computation"),
    "python-float32": Rule("a graph may do the reference's Python arithmetic in float32, which explains the error"),
    "eager-varies": Rule(
        "eager gives another result when it is run again, so the subject may only share its fault", non_finite=True
    ),
    "eager-wrong": Rule("eager is wrong at the same elements, so the subject may only share its fault"),
    "wrong-gradient": Rule("PyTorch's own gradient is wrong here, and finite differences side with the subject"),
    "no-oracle": Rule("float64 overflows or meets a pole too, so it cannot say what is right"),
    "pole": Rule("rounding may land on a pole or a singular matrix", non_finite=True),
    "second-derivative": Rule("a second derivative's error is small beside the first derivative"),
    "near-miss": Rule("a small error lies just outside the envelope, which is only an estimate"),
    "old-golden": Rule(
        "the opparity that recorded this golden left the whole value undecided; record it again", non_finite=True
    ),
}
