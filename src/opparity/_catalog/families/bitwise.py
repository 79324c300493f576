"""Operations on the bits of integers."""

from functools import partial

import numpy as np
import torch

from opparity._cases.draw import ANY, Arguments, Draw, between, call
from opparity._catalog.families.binary import binary, operands
from opparity._catalog.families.unary import unary
from opparity._catalog.op import INTEGERS, declare

_BITS = (*INTEGERS, torch.bool)

_bitwise = partial(binary, scalars="either", dtypes=_BITS, family="bitwise")
_bitwise("bitwise_and", numpy=np.bitwise_and)
_bitwise("bitwise_or", numpy=np.bitwise_or)
_bitwise("bitwise_xor", numpy=np.bitwise_xor)
unary("bitwise_not", dtypes=_BITS, family="bitwise", numpy=np.invert)


def shift(d: Draw) -> Arguments:
    """Unlike C++, PyTorch defines a shift by a negative count or by the whole width: every bit goes."""
    width = torch.iinfo(d.dtype).bits
    return call(*operands(d, ANY, between(0, width - 1, also=(width - 1, width, 1)), "either"))


declare("bitwise_left_shift", shift, dtypes=INTEGERS, numpy=np.left_shift)
declare("bitwise_right_shift", shift, dtypes=INTEGERS, numpy=np.right_shift)
