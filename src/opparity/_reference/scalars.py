"""Python scalars that the reference worked out in float64, and that a kernel may work out in float32.

An optimiser's `1 - beta` loses digits there, and so does all that is derived from `beta`, such as a bias correction.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from opparity._aten.undefined import Arguments
from opparity._cases.case import leaves, substitute
from opparity._reference.tape import Tape

_TYPED_DIGITS = 8


def error_in_float32(tape: Tape) -> float:
    """The largest relative error of a scalar that is 1 minus a typed number. Zero if there is none."""
    numbers = {abs(number) for node in tape.nodes for number in leaves(node.arguments, float)}
    complements = {n: beta for n in numbers if _is_derived(n) and n < 0.5 and n == 1 - (beta := _typed(1 - n))}
    return max((abs(float(np.float32(beta)) - beta) / number for number, beta in complements.items()), default=0)


def signs(run: int) -> Iterator[int]:
    """For each derived scalar of a run. Any two go apart in one of the first runs, and together in another."""
    return (-1 if number >> run & 1 else 1 for number in itertools.count())


def moved(arguments: Arguments, error: float, directions: Iterator[int]) -> Arguments:
    """With each derived scalar off by `error`, up or down."""
    return substitute(arguments, float, lambda n: n * (1 + next(directions) * error) if _is_derived(n) else n)


def _typed(number: float) -> float:
    return float(f"{number:.{_TYPED_DIGITS}g}")


def _is_derived(number: float) -> bool:
    return math.isfinite(number) and number != _typed(number)
