"""Operators that join several tensors into one."""

from collections.abc import Callable, Sequence

import numpy as np

from opparity._cases.case import Tensor
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.families.indexing import resized
from opparity._catalog.op import Generate, declare, op


def _count(d: Draw) -> int:
    return d.pick(1, 2, 3, 2, 5)


def _members(d: Draw, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Tensors of these shapes. Their dtypes may differ, and the first may come again at the end."""
    first = d.tensor(shapes[0])
    mixed = d.chance(0.4)
    rest = [d.tensor(shape, dtype=d.other_dtype() if mixed else d.dtype) for shape in shapes[1:]]
    if not d.chance(0.1):
        return [first, *rest]
    first, again = d.twice(first)
    return [first, *rest, again]


def _along(d: Draw, shape: Sequence[int], dim: int) -> list[tuple[int, ...]]:
    """Shapes that differ only along this axis, where some are empty."""
    return [tuple(shape), *(resized(shape, dim, 0 if d.chance(0.15) else d.size()) for _ in range(_count(d) - 1))]


@op("cat", numpy=lambda tensors, dim=0: np.concatenate(tensors, dim))
def _cat(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3, 4))
    dim = d.maybe(d.axis(len(shape)))
    shapes = _along(d, shape, dim or 0)
    # An empty vector may be joined to a tensor of any rank.
    if d.chance(0.1):
        shapes.insert(d.integer(0, len(shapes)), (0,))
    members = _members(d, shapes)
    return call(tuple(members) if d.chance(0.3) else members, dim=dim)


@op("stack", numpy=lambda tensors, dim=0: np.stack(tensors, dim))
def _stack(d: Draw) -> Arguments:
    shape = d.shape()
    return call(_members(d, [shape] * _count(d)), dim=d.maybe(d.axis(len(shape) + 1)))


def _stacking(axis: Callable[[int], int]) -> Generate:
    """`axis` gives the joined axis for a rank. Where the members lack it, the operator adds it."""

    def generate(d: Draw) -> Arguments:
        shape = d.shape()
        dim = axis(len(shape))
        return call(_members(d, _along(d, shape, dim) if dim < len(shape) else [shape] * _count(d)))

    return generate


declare("hstack", _stacking(lambda rank: 0 if rank == 1 else 1), numpy=np.hstack)
declare("vstack", _stacking(lambda rank: 0 if rank > 1 else rank), numpy=np.vstack)
declare("dstack", _stacking(lambda rank: 2), numpy=np.dstack)


@op("column_stack", numpy=np.column_stack)
def _column_stack(d: Draw) -> Arguments:
    rows = d.size()
    return call(_members(d, [(rows, d.size()) if d.chance(0.5) else (rows,) for _ in range(_count(d))]))


def _scipy_block_diag(*blocks: np.ndarray) -> np.ndarray:
    import scipy.linalg

    return scipy.linalg.block_diag(*blocks)


@op("block_diag", numpy=_scipy_block_diag)
def _block_diag(d: Draw) -> Arguments:
    return call(*_members(d, [d.shape((2, 1, 0), most=2051) for _ in range(_count(d))]))
