"""Products of vectors and matrices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opparity._cases.case import ANY, Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import declare, op

_MOST_OUTPUTS = 2**19
_EQUATIONS = (
    *("ij,jk->ik", "i,i->", "ij->ji", "ij->", "ii->i", "ii", "i,j->ij", "ij,j", "ij,ij->i", "ij,kj->ik"),
    *("bij,bjk->bik", "...ij,...jk->...ik", "bhid,bhjd->bhij", "ijk,ikl->lj", "bi,oij,bj->bo", "ij,jk,kl->il"),
)
CHAINED = Domain(mild=True)
"""For three or more factors. Any grouping of them will do, and it decides what overflows and where NaN appears."""


def _side(d: Draw) -> int:
    """Often 1: a single row or column takes other kernels, and its stride says nothing."""
    size = d.size()
    return 1 if d.chance(0.18) else size


def _sides(d: Draw, batch: tuple[int, ...] = ()) -> tuple[int, int, int]:
    """Rows, depth and columns of a product whose result is of bounded size."""
    rows, depth, columns = _side(d), _side(d), _side(d)
    return rows, depth, min(columns, max(1, _MOST_OUTPUTS // max(1, rows * math.prod(batch))))


def _scaled(d: Draw, shape: tuple[int, ...], first: Tensor, second: Tensor) -> Arguments:
    """`beta * input + alpha * product`. A zero `beta` must keep the input's NaNs out, however it is spelled."""
    factors = (0, 0.0, 1, 0.5, 2, -1.5) if d.floating else (0, 1, 2, 3)
    beta, alpha = (d.pick(*factors) if d.chance(0.45) else OMIT for _ in range(2))
    return call(d.tensor(d.broadcast(shape)), first, second, beta=beta, alpha=alpha)


def _added(product: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def reference(x: Any, first: Any, second: Any, beta: float = 1, alpha: float = 1) -> Any:
        if x.dtype == bool:
            raise NotImplementedError("NumPy turns booleans into integers when it scales them.")
        return beta * x + alpha * product(first, second)

    return reference


@op("matmul linalg.matmul", numpy=np.matmul)
def _matmul(d: Draw) -> Arguments:
    left, right = d.pick((2, 2), (1, 1), (2, 1), (1, 2), (3, 3), (3, 2), (2, 3), (3, 1), (1, 3))
    batch = d.shape((1, 2)) if 3 in (left, right) else ()
    rows, depth, columns = _sides(d, batch)
    batches = (batch, d.broadcast(batch)) if left == right == 3 else (batch, batch)
    first, second = reversed(batches) if d.chance(0.5) else batches
    return call(
        d.tensor(((depth,), (rows, depth), (*first, rows, depth))[left - 1]),
        d.tensor(((depth,), (depth, columns), (*second, depth, columns))[right - 1]),
    )


@op("mm", numpy=np.matmul)
def _mm(d: Draw) -> Arguments:
    rows, depth, columns = _sides(d)
    return call(d.tensor((rows, depth)), d.tensor((depth, columns)))


@op("bmm", numpy=np.matmul)
def _bmm(d: Draw) -> Arguments:
    batch = d.size()
    rows, depth, columns = _sides(d, (batch,))
    return call(d.tensor((batch, rows, depth)), d.tensor((batch, depth, columns)))


@op("mv", numpy=np.matmul)
def _mv(d: Draw) -> Arguments:
    rows, depth = _side(d), _side(d)
    return call(d.tensor((rows, depth)), d.tensor((depth,)))


def _two_vectors(d: Draw) -> Arguments:
    vector = d.tensor((d.size(),))
    return call(*d.twice(vector)) if d.chance(0.1) else call(vector, vector)


declare("dot", _two_vectors, numpy=np.dot)
declare("vdot", _two_vectors, numpy=np.vdot)


@op("linalg.vecdot", numpy=lambda x, y, dim=-1: np.sum(np.conj(x) * y, axis=dim))
def _vecdot(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3))
    return call(d.tensor(shape), d.tensor(d.pick(shape, shape, shape[-1:])), dim=d.maybe(d.axis(len(shape))))


@op("inner", numpy=np.inner)
def _inner(d: Draw) -> Arguments:
    rows, depth, columns = _sides(d, (2,))
    first = d.pick((depth,), (rows, depth), (2, rows, depth), ())
    return call(d.tensor(first), d.tensor(d.pick((depth,), (columns, depth))))


@op("outer", numpy=np.outer)
def _outer(d: Draw) -> Arguments:
    return call(d.tensor((_side(d),)), d.tensor((_side(d),), dtype=d.other_dtype()))


@op("addmm", numpy=_added(np.matmul))
def _addmm(d: Draw) -> Arguments:
    rows, depth, columns = _sides(d)
    return _scaled(d, (rows, columns), d.tensor((rows, depth)), d.tensor((depth, columns)))


@op("baddbmm", numpy=_added(np.matmul))
def _baddbmm(d: Draw) -> Arguments:
    first, second = _bmm(d).args
    return _scaled(d, (*first.shape[:2], second.shape[2]), first, second)


@op("addbmm", numpy=_added(lambda first, second: (first @ second).sum(0)))
def _addbmm(d: Draw) -> Arguments:
    first, second = _bmm(d).args
    return _scaled(d, (first.shape[1], second.shape[2]), first, second)


@op("addmv", numpy=_added(np.matmul))
def _addmv(d: Draw) -> Arguments:
    matrix, vector = _mv(d).args
    return _scaled(d, matrix.shape[:1], matrix, vector)


@op("addr", numpy=_added(np.outer))
def _addr(d: Draw) -> Arguments:
    rows, columns = _side(d), _side(d)
    return _scaled(d, (rows, columns), d.tensor((rows,)), d.tensor((columns,)))


@op("einsum", numpy=np.einsum)
def _einsum(d: Draw) -> Arguments:
    equation = d.pick(*_EQUATIONS)
    terms = equation.partition("->")[0].replace("...", "ab").split(",")
    # An index that repeats within an operand makes that operand quadratic in it.
    sizes = {index: d.size(most=513) if index * 2 in terms else _side(d) for index in dict.fromkeys("".join(terms))}
    domain = CHAINED if len(terms) > 2 else ANY
    return call(equation, *(d.tensor([sizes[index] for index in term], domain) for term in terms))


@op("tensordot", numpy=lambda x, y, dims=2: np.tensordot(x, y, dims))
def _tensordot(d: Draw) -> Arguments:
    left, shared, right = d.shape((1, 0, 2)), d.shape((2, 1, 0)), d.shape((1, 0))
    count = len(shared)
    if count and d.chance(0.4):
        dims = (list(range(count)), list(range(len(right), len(right) + count))[::-1])
        return call(d.tensor((*shared, *left)), d.tensor((*right, *shared[::-1])), dims=dims)
    return call(d.tensor((*left, *shared)), d.tensor((*shared, *right)), dims=d.maybe(2) if count == 2 else count)


@op("kron", numpy=np.kron)
def _kron(d: Draw) -> Arguments:
    ranks = (2, 1, 3, 0)
    large, small = d.tensor(d.shape(ranks)), d.tensor(d.shape(ranks, most=3))
    return call(small, large) if d.chance(0.5) else call(large, small)


@op("nn.functional.linear", numpy=lambda x, weight, bias=0: x @ weight.T + bias)
def _linear(d: Draw) -> Arguments:
    batch = d.shape((0, 1, 2))
    rows, inputs, outputs = _sides(d, batch)
    x = d.tensor((inputs,) if d.chance(0.1) else (*batch, rows, inputs))
    if d.chance(0.05):
        return call(x, d.tensor((inputs,)))
    return call(x, d.tensor((outputs, inputs)), bias=d.tensor((outputs,)) if d.chance(0.6) else OMIT)


@op("nn.functional.bilinear", numpy=lambda x, y, w, bias=0: np.einsum("...i,oij,...j->...o", x, w, y) + bias)
def _bilinear(d: Draw) -> Arguments:
    # PyTorch runs one product for each output feature.
    batch, first, second, outputs = d.shape((1, 2, 0)), d.size(1), d.size(1), d.size(1, 129)
    x, y, weight = (d.tensor(shape, CHAINED) for shape in ((*batch, first), (*batch, second), (outputs, first, second)))
    return call(x, y, weight, bias=d.tensor((outputs,)) if d.chance(0.6) else OMIT)
