"""Operations on the bits of integers."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from opparity._cases.case import ANY, Domain, Tensor
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.families.binary import binary, operands
from opparity._catalog.families.unary import unary
from opparity._catalog.op import INTEGERS, declare

_BITS = (*INTEGERS, torch.bool)

_bitwise = partial(binary, scalars="either", dtypes=_BITS, family="bitwise")
_bitwise("bitwise_and", numpy=np.bitwise_and)
_bitwise("bitwise_or", numpy=np.bitwise_or)
_bitwise("bitwise_xor", numpy=np.bitwise_xor)
unary("bitwise_not", dtypes=_BITS, family="bitwise", numpy=np.invert)


def _counts(dtype: torch.dtype) -> Domain:
    most = 8 * dtype.itemsize - 1
    return between(0, most, strict=True, also=(most, 1))


def shift(d: Draw) -> Arguments:
    """The manual leaves undefined a count that is negative, or as large as the width of the promoted dtype."""
    x, count = operands(d, ANY, _counts(d.dtype), "either")
    if not (isinstance(x, Tensor) and isinstance(count, Tensor)) or x.dtype == count.dtype:
        return call(x, count)
    # A 0-d operand does not widen the other.
    stand_ins = (torch.empty((0,) * bool(t.ndim), dtype=t.dtype, device="cpu") for t in (x, count))
    return call(x, replace(count, domain=_counts(torch.result_type(*stand_ins))))


declare("bitwise_left_shift", shift, dtypes=INTEGERS, numpy=np.left_shift)
declare("bitwise_right_shift", shift, dtypes=INTEGERS, numpy=np.right_shift)
