"""Comparisons, membership and logical connectives."""

import math
from functools import partial

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.families.binary import binary, operands
from opparity._catalog.families.unary import unary
from opparity._catalog.keywords import optional
from opparity._catalog.op import FLOATS, INTEGERS, REAL, declare, op

_TOLERANCES = {"rtol": (0.5, 0, 0.0, 1e-3), "atol": (1.0, 0, 0.0, 1e-3), "equal_nan": (True, False)}
_TIED = Domain(also=(0, 1, 1, 1), grad=False)
"""Independent floats are never equal, so both operands get some values in common."""

_comparison = partial(binary, left=_TIED, right=_TIED, scalars="right", family="comparison")
_comparison("eq", numpy=np.equal)
_comparison("ne not_equal", numpy=np.not_equal)
_comparison("lt less", dtypes=REAL, numpy=np.less)
_comparison("le less_equal", dtypes=REAL, numpy=np.less_equal)
_comparison("gt greater", dtypes=REAL, numpy=np.greater)
_comparison("ge greater_equal", dtypes=REAL, numpy=np.greater_equal)

_SOME_FALSE = Domain(also=(0,), grad=False)
_logical = partial(binary, left=_SOME_FALSE, right=_SOME_FALSE, family="comparison")
_logical("logical_and", numpy=np.logical_and)
_logical("logical_or", numpy=np.logical_or)
_logical("logical_xor", numpy=np.logical_xor)
unary("logical_not", _SOME_FALSE, family="comparison", numpy=np.logical_not)


def closeness(d: Draw) -> Arguments:
    if d.chance(0.3):
        pair = d.twice(d.tensor(d.shape(), Domain(also=(math.nan,) * d.dtype.is_floating_point, grad=False)))
    else:
        pair = operands(d, _TIED, _TIED, mixed=False)
    return call(*pair, **optional(d, _TOLERANCES))


declare("isclose allclose", closeness)


@op("equal", numpy=np.array_equal)
def equal(d: Draw) -> Arguments:
    """A pair that is equal, or differs in one element only: random pairs differ at the very first."""
    if d.chance(0.3):
        return call(*operands(d, _TIED, _TIED))
    shape = d.shape()
    if d.chance(0.3):
        return call(*d.twice(d.tensor(shape, Domain(grad=False))))
    first = torch.arange(math.prod(shape), device="cpu") % 5
    second = first.clone()
    if len(first) and d.chance(0.6):
        position = d.pick(-1, 0, len(first) // 2)
        second[position] = second[position] == 0
    return call(*(d.constant(values.view(shape), d.dtype) for values in (first, second)))


@op("isin", dtypes=(*FLOATS, *INTEGERS), numpy=np.isin)
def isin(d: Draw) -> Arguments:
    """Few test elements are compared one by one and many are sorted, so their number has a wide range."""
    elements = d.tensor(d.shape(), _TIED)
    tests = d.tensor(d.pick((d.size(most=300),), (), (2, 3), (150,)), _TIED, d.other_dtype())
    if d.chance(0.15):
        return call(_distinct(d), _distinct(d), assume_unique=True, invert=d.maybe(True, False))
    pair = d.pick((elements, d.scalar()), (d.scalar(), tests)) if d.chance(0.25) else (elements, tests)
    return call(*pair, assume_unique=d.maybe(False), invert=d.maybe(True, False))


def _distinct(d: Draw) -> Tensor:
    """Small enough to stay distinct in every dtype."""
    return d.tensor((d.size(most=100),), Domain(0, 120, strict=True, structure="unique", grad=False))
