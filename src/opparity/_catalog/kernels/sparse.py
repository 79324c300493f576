"""Kernels for COO and compressed tensors. A case holds dense ones, which are thinned and converted for the call."""

from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.written import WIDE, Function, converting, dense, kernel

_FINITE = Domain(finite=True, mild=True, grad=False, contiguous=True)
"""A stored zero times an infinity is NaN, and an absent one is not."""


def _thinned(x: torch.Tensor) -> torch.Tensor:
    """By a neighbour's sign, which no rounding changes."""
    return torch.where(x.roll(1) < 0, 0, x)


def _coo(x: torch.Tensor) -> torch.Tensor:
    return _thinned(x).to_sparse()


def _csr(x: torch.Tensor) -> torch.Tensor:
    return _thinned(x).to_sparse_csr()


def _csc(x: torch.Tensor) -> torch.Tensor:
    return _thinned(x).to_sparse_csc()


def _uncoalesced(x: torch.Tensor) -> torch.Tensor:
    """Every element is stored twice."""
    once = _coo(x)
    return torch.sparse_coo_tensor(once.indices().repeat(1, 2), once.values().repeat(2), x.shape, check_invariants=True)


def _matrix(d: Draw) -> Tensor:
    return d.tensor(d.shape(2, least=1, most=65), _FINITE)


def _one(d: Draw) -> Arguments:
    return call(_matrix(d))


def _two(d: Draw) -> Arguments:
    return call(first := _matrix(d), d.tensor(first.shape, _FINITE))


def _along_an_axis(d: Draw) -> Arguments:
    return call(_matrix(d), d.pick(1, 0))


def _product(d: Draw) -> Arguments:
    return call(first := _matrix(d), d.tensor((first.shape[1], d.size(1, 65)), _FINITE))


def _in_blocks(d: Draw) -> Arguments:
    block = d.pick(2, 1, 3), d.pick(2, 1, 3)
    return call(d.tensor([side * d.size(1, 17) for side in block], _FINITE), block)


def _grown(d: Draw) -> Arguments:
    return call(x := _matrix(d), [length + d.pick(1, 0, 3) for length in x.shape], 2, 0)


def _stored_parts(op: Function, x: torch.Tensor, *args: Any) -> Any:
    result = op(_thinned(x), *args)
    by_row = result.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (result.crow_indices(), result.col_indices()) if by_row else (result.ccol_indices(), result.row_indices())
    return *indices, result.values()


def _coalesced_parts(op: Function, x: torch.Tensor) -> Any:
    result = op(_uncoalesced(x)._coalesced_(False))
    return result.indices(), result.values()


def _flag(op: Function, x: torch.Tensor, coalesced: bool) -> Any:
    result = op(_coo(x), coalesced)
    return result.is_coalesced(), result.to_dense()


_COO, _CSR = converting(_coo), converting(_csr)

# What a sparse tensor is made of.
kernel("indices _indices values _values _nnz sparse_dim dense_dim _dimI _dimV", _one, _COO)
kernel("crow_indices crow_indices_copy col_indices col_indices_copy values_copy", _one, _CSR)
kernel("ccol_indices ccol_indices_copy row_indices row_indices_copy", _one, converting(_csc))
kernel("_coalesce", _one, _coalesced_parts)
kernel("_coalesced _coalesced_", lambda d: call(_matrix(d), d.pick(False, True)), _flag)

# From one layout or size to another.
kernel("_to_sparse_csr _to_sparse_csc", _one, _stored_parts)
kernel("_to_sparse_bsr _to_sparse_bsc", _in_blocks, _stored_parts)
kernel("copy_sparse_to_sparse copy_sparse_to_sparse_", _two, converting(_coo, _coo))
kernel("resize_as_sparse resize_as_sparse_", _two, converting(_coo, _coo))
kernel("sparse_resize sparse_resize_ sparse_resize_and_clear sparse_resize_and_clear_", _grown, _COO)
kernel("_sparse_broadcast_to", lambda d: call(x := _matrix(d), (d.size(1, 3), *x.shape)), _COO)


def _from_coordinates(build: Function, x: torch.Tensor) -> torch.Tensor:
    parts = _coo(x)
    return dense(build(2, 0, x.shape, parts.indices(), parts.values(), dtype=x.dtype, layout=torch.sparse_coo))


def _from_rows(build: Function, x: torch.Tensor, *size: Any) -> torch.Tensor:
    parts = _csr(x)
    rows = parts.crow_indices(), parts.col_indices(), parts.values()
    return dense(build(*rows, *size, dtype=x.dtype, layout=torch.sparse_csr))


def _compressing(convert: Function, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return convert(_coo(x).indices()[0], len(x), **kwargs)


def _expanding(convert: Function, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    parts = _csr(x)
    return convert(parts.crow_indices(), parts.col_indices(), **kwargs)


def _empty(d: Draw, *dimensions: int) -> Arguments:
    return call(*dimensions, _matrix(d).shape, dtype=d.dtype, layout=torch.sparse_coo)


def _diagonals(d: Draw) -> Arguments:
    side = d.size(2, 65)
    offsets = d.pick((0,), (1, -1), (0, -1, 1))
    return call(d.tensor((len(offsets), side), _FINITE), d.constant(offsets), (side, side))


kernel("_sparse_coo_tensor_with_dims_and_tensors", _one, _from_coordinates)
kernel("sparse_compressed_tensor.comp_plain_value", _one, _from_rows)
kernel("sparse_compressed_tensor.comp_plain_value_size", lambda d: call(x := _matrix(d), x.shape), _from_rows)
kernel("_convert_indices_from_coo_to_csr", lambda d: call(_matrix(d), out_int32=d.maybe(True)), _compressing)
kernel("_convert_indices_from_csr_to_coo", lambda d: call(_matrix(d), out_int32=d.maybe(True)), _expanding)
kernel("sparse_coo_tensor.size", _empty, converting())
kernel("_sparse_coo_tensor_with_dims", lambda d: _empty(d, 2, 0), converting())
kernel("_spdiags", _diagonals, converting())


def _reduced(d: Draw) -> Arguments:
    return call(_matrix(d), d.pick([1], [0], [0, 1]), True)


def _sampled(d: Draw) -> Arguments:
    left, right = _product(d).args
    pattern = d.tensor((left.shape[0], right.shape[1]), _FINITE)
    return call(pattern, left, right, beta=d.maybe(2, 0.5), alpha=d.maybe(-1, 0.5))


def _reduced_product(d: Draw) -> Arguments:
    return call(*_product(d).args, d.pick("sum", "mean", "amax", "amin"))


def _values_only(product: Function, x: torch.Tensor, other: torch.Tensor, reduce: str) -> torch.Tensor:
    """The second result is a workspace for the backward pass."""
    return product(_csr(x), other, reduce)[0]


def _product_gradient(d: Draw) -> Arguments:
    pattern, left, right = _sampled(d).args
    return call(left, pattern, right, d.pick("sum", "mean"))


def _without_workspace(backward: Function, x: torch.Tensor, *args: Any) -> Any:
    """Sums and means leave it empty."""
    return dense(backward(_csr(x), *args, x.new_empty(0, dtype=torch.int64), [True, True]))


def _sum_gradient(d: Draw) -> Arguments:
    x, axis = _along_an_axis(d).args
    return call(x, [axis])


def _after_a_sum(backward: Function, x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """The sum stands in for its own gradient, which has the same pattern."""
    return dense(backward(torch.sparse.sum(_coo(x), axes), _coo(x), axes))


def _softmax_gradient(d: Draw, low: float, high: float) -> Arguments:
    incoming, axis = _along_an_axis(d).args
    return call(incoming, d.tensor(incoming.shape, replace(_FINITE, low=low, high=high, strict=True)), axis)


def _on_one_pattern(backward: Function, incoming: torch.Tensor, output: torch.Tensor, axis: int) -> torch.Tensor:
    """Of the input, only the pattern is read."""
    grad = _coo(incoming)
    return dense(backward(grad, output.sparse_mask(grad), axis, grad))


kernel("_sparse_csr_sum.dim_dtype _sparse_csr_prod.dim_dtype", _reduced, _CSR, WIDE)
kernel("native_norm", lambda d: call(_matrix(d), d.pick(2, 1, 3)), _COO)
kernel("native_norm.ScalarOpt_dim_dtype", lambda d: call(_matrix(d), d.pick(2, 1, 3), [0, 1], False, None), _COO)
kernel("hspmm", _product, _COO, WIDE)
kernel("sparse_sampled_addmm", _sampled, _CSR, WIDE)
kernel("_sparse_mask_projection", _two, converting(_coo, _coo))
kernel("_sparse_mm_reduce_impl", _reduced_product, _values_only, WIDE)
kernel("_sparse_mm_reduce_impl_backward", _product_gradient, _without_workspace, WIDE)
kernel("_sparse_sum_backward", _sum_gradient, _after_a_sum, WIDE)
kernel("_sparse_softmax_backward_data", lambda d: _softmax_gradient(d, 0, 1), _on_one_pattern, WIDE)
kernel("_sparse_log_softmax_backward_data", lambda d: _softmax_gradient(d, -8, 0), _on_one_pattern, WIDE)
