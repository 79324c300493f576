"""Operators that give a tensor other memory, or another view of its own."""

import math
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import INEXACT, REAL
from opparity._catalog.written import Function, kernel

_PLAIN = Domain(grad=False)
_DENSE = Domain(grad=False, contiguous=True)


def _one(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _PLAIN))


def _two(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _DENSE), d.tensor(d.shape(), _DENSE))


def _realiased(d: Draw) -> Arguments:
    rows, columns = d.shape(2, least=1)
    geometry = d.pick(((columns, rows), (rows, 1)), ((rows * columns,), (1,)))
    return call(d.tensor((rows, columns), _DENSE), *geometry)


def _shrunk(d: Draw) -> Arguments:
    """Growing would leave elements unfilled."""
    x = d.tensor(d.shape((1, 2, 3)), _DENSE)
    return call(x, [d.integer(0, length) for length in reversed(x.shape)])


def _shrunk_like(d: Draw) -> Arguments:
    x, size = _shrunk(d).args
    return call(x, d.tensor(size, _DENSE))


def _window(d: Draw) -> Arguments:
    size, offset = d.shape(2, least=1), d.pick(0, 1, 5)
    strides = d.pick((size[1], 1), (1, size[0]))
    return call(d.tensor(d.shape(), _DENSE), d.tensor((offset + math.prod(size),), _DENSE), offset, size, strides)


def _slice(d: Draw) -> Arguments:
    x = d.tensor(d.shape((1, 2, 3), least=1), _DENSE)
    axis = d.integer(0, x.ndim - 1)
    return call(x, axis, d.integer(0, x.shape[axis] - 1), x.shape[axis], d.pick(1, 2))


def _on_copies(op: Function, *tensors: torch.Tensor) -> Any:
    """A case's own tensors must keep their memory and their shapes."""
    return op(*[tensor.clone() for tensor in tensors])


def _emptied(op: Function, x: torch.Tensor) -> Any:
    result = op(x.clone())
    return result, result.ndim, result.numel()


def _on_a_storage(op: Function, x: torch.Tensor, source: torch.Tensor, *window: Any) -> torch.Tensor:
    return op(x.clone(), source.clone().untyped_storage(), *window)


def _with_an_alias_and_a_copy(is_set_to: Function, x: torch.Tensor) -> Any:
    return is_set_to(x, x.view(x.shape)), is_set_to(x, x.clone())


def _undoing_a_slice(inverse: Function, x: torch.Tensor, *where: int) -> torch.Tensor:
    return inverse(torch.ops.aten.slice(x, *where), x, *where)


def _resolved(view: Function, x: torch.Tensor) -> torch.Tensor:
    """Whether the negation is lazy is no part of the result."""
    return view(x).resolve_neg()


kernel("_lazy_clone", _one, _on_copies, REAL)
kernel("set set_", _one, _emptied, REAL)
kernel("_neg_view _neg_view_copy", _one, _resolved, INEXACT)
kernel("_reshape_alias _reshape_alias_copy", _realiased, dtypes=REAL)
kernel("resize", _shrunk, dtypes=REAL)
kernel("resize_as", _shrunk_like, dtypes=REAL)
kernel("set.source_Tensor set_.source_Tensor", _two, _on_copies, REAL)
kernel("set.source_Storage set_.source_Storage", _two, _on_a_storage, REAL)
kernel("set.source_Storage_storage_offset set_.source_Storage_storage_offset", _window, _on_a_storage, REAL)
kernel("is_set_to", lambda d: call(d.tensor(d.shape(least=2), _DENSE)), _with_an_alias_and_a_copy, REAL)
kernel("slice_inverse", _slice, _undoing_a_slice, REAL)
