"""Matrix products in groups, as a mixture of experts needs."""

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import FLOATS, op

_ALIGNED = 8
"""Strides must be multiples of 16 bytes, which rules out most lengths and layouts."""
_DENSE = Domain(contiguous=True)


@op("F.grouped_mm", dtypes=FLOATS)
def grouped_mm(d: Draw) -> Arguments:
    groups, rows = d.size(1, 35), d.size(1, 300)
    depth, columns = _ALIGNED * d.size(1, 17), _ALIGNED * d.size(1, 17)
    weights = d.tensor((groups, depth, columns), _DENSE)
    if not d.chance(0.7):
        return call(d.tensor((groups, rows, depth), _DENSE), weights)
    # The last group ends with the rows, since those after it are left uninitialised.
    ends = [*sorted(d.integer(0, rows) for _ in range(groups - 1)), rows]
    return call(d.tensor((rows, depth), _DENSE), weights, offs=d.constant(ends, torch.int32))
