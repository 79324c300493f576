"""Fused arithmetic, and the helpers behind public operators."""

from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.op import COMPLEX, FLOATS, INTEGERS
from opparity._catalog.written import WIDE, Function, by_schema, kernel

_NO_GRADIENT = Domain(grad=False)
_MILD = Domain(mild=True, grad=False)
_NUMBERS = (*FLOATS, *INTEGERS)


def _add_relu(d: Draw, scalar: bool = False) -> dict[str, Any]:
    # The kernel clamps at the largest finite number, and nothing says whether it should.
    x = d.tensor(d.shape(), _MILD)
    other = d.scalar() if scalar else d.tensor(d.broadcast(x.shape), _MILD)
    return {"self": x, "other": other, "alpha": d.maybe(2, 1, -1)}


def _addmm_activation(d: Draw) -> Arguments:
    rows, depth, columns = d.shape(3, least=1, most=300)
    operands = (d.tensor(shape, _MILD) for shape in ((columns,), (rows, depth), (depth, columns)))
    return call(*operands, beta=d.maybe(2, 0.5), alpha=d.maybe(-1, 0.5), use_gelu=d.pick(False, True))


def _linear_combination(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 1, 3), least=1, most=130), _MILD)
    return call(x, d.tensor((d.size(1, 9), x.shape[0]), _MILD))


def _scaled_products(d: Draw) -> dict[str, Any]:
    shapes = [d.shape() for _ in range(d.pick(2, 1, 3))]
    lists = {name: [d.tensor(shape, _MILD) for shape in shapes] for name in ("self", "tensor1", "tensor2")}
    scalars = d.constant([d.scalar() for _ in shapes], torch.float32)
    return lists | {"scalars": replace(scalars, domain=replace(scalars.domain, contiguous=True))}


def _sum_of_powers(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 1, 3), least=1), _MILD)
    return call(x, d.pick(2, 1, 3, 0.5), dim=d.maybe(d.axes(x.ndim)), keepdim=d.maybe(True, False))


def _sums_of_powers(d: Draw) -> Arguments:
    return call([d.tensor(d.shape(least=1), _MILD) for _ in range(d.pick(2, 1, 3))], d.pick(2, 1, 3, 0.5))


def _glu_tangents(d: Draw) -> Arguments:
    half = d.shape((2, 1, 3), least=1)
    axis = d.integer(0, len(half) - 1)
    whole = (*half[:axis], 2 * half[axis], *half[axis + 1 :])
    return call(*(d.tensor(shape, _MILD) for shape in (whole, half, whole, half, whole)), axis)


by_schema("_add_relu.Tensor _add_relu_.Tensor", _add_relu, dtypes=WIDE)
by_schema("_add_relu.Scalar _add_relu_.Scalar", lambda d: _add_relu(d, scalar=True), dtypes=WIDE)
kernel("_addmm_activation", _addmm_activation)
kernel("_compute_linear_combination", _linear_combination, dtypes=WIDE)
by_schema("_foreach_addcmul.Tensor _foreach_addcmul_.Tensor", _scaled_products)
by_schema("_foreach_addcdiv.Tensor _foreach_addcdiv_.Tensor", _scaled_products)
kernel("linalg__powsum", _sum_of_powers)
kernel("_foreach_powsum.Scalar", _sums_of_powers)
kernel("glu_backward_jvp", _glu_tangents)


def _square(d: Draw, structure: str) -> Any:
    side = d.size(1, 33)
    return d.tensor((*d.shape((0, 1), least=1, most=5), side, side), Domain(structure=structure, grad=False))


def _factored_system(d: Draw) -> Arguments:
    factor = _square(d, "invertible")
    return call(d.tensor((*factor.shape[:-1], d.size(1, 33)), _MILD), factor, d.pick(False, True))


def _real_spectrum(eigvals: Function, x: torch.Tensor) -> torch.Tensor:
    """Eigenvalues come in any order. Those of a Hermitian matrix are real, so they can be sorted."""
    return eigvals(x).real.sort(-1).values


kernel("_cholesky_solve_helper", _factored_system, dtypes=WIDE)
kernel("_linalg_eigvals", lambda d: call(_square(d, "symmetric")), _real_spectrum, (*WIDE, *COMPLEX))


def _running_extreme(d: Draw) -> dict[str, Any]:
    x = d.tensor(d.shape((1, 2, 3), least=1), _NO_GRADIENT)
    outputs = {"values": d.tensor(x.shape), "indices": d.tensor(x.shape, dtype=torch.int64)}
    return {"self": x, **outputs, "dim": d.integer(0, x.ndim - 1)}


def _gathered(helper: Function, x: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, dim: int) -> Any:
    """The index of any tied element will do."""
    positions = indices.clone()
    helper(x, values, positions, dim)
    return x.gather(dim, positions)


def _scatter(d: Draw) -> dict[str, Any]:
    x = d.tensor(d.shape((1, 2, 3), least=1), _MILD)
    axis = d.integer(0, x.ndim - 1)
    shape = (*x.shape[:axis], d.size(1, 9), *x.shape[axis + 1 :])
    source = {"src": d.tensor(shape, _MILD), "value": d.scalar(), "reduce": d.pick("add", "multiply")}
    return {"self": x, "dim": axis, "index": d.indices(shape, x.shape[axis]), **source}


def _search(d: Draw) -> Arguments:
    boundaries = d.tensor((d.size(),), Domain(finite=True, structure="sorted", grad=False))
    return call(boundaries, d.pick(0, 1, 2, 7), out_int32=d.maybe(True), right=d.maybe(True, False))


def _repeated_slices(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 1, 3), least=1, most=130), between(0, 1, strict=True))
    return call(x, d.axis(x.ndim), True, True)


def _closed_range(d: Draw) -> dict[str, Any]:
    start = d.pick(0, 1, -3)
    return {"start": start, "end": start + d.size(0, 200), "step": d.maybe(2, 1), "dtype": d.dtype}


def _padded_sequences(d: Draw) -> Arguments:
    steps, count, features = d.shape(3, least=1, most=35)
    lengths, batch_first = sorted((d.integer(1, steps) for _ in range(count)), reverse=True), d.pick(False, True)
    shape = (count, steps, features) if batch_first else (steps, count, features)
    return call(d.tensor(shape), d.constant(lengths), batch_first)


by_schema("_cummax_helper _cummin_helper", _running_extreme, _gathered, _NUMBERS)
by_schema("scatter.reduce scatter_.reduce scatter_.value_reduce", _scatter)
kernel("searchsorted.Scalar", _search, dtypes=_NUMBERS)
kernel("unique_dim_consecutive", _repeated_slices, dtypes=INTEGERS)
by_schema("range range.step", _closed_range, dtypes=(*WIDE, torch.int64, torch.int32))
kernel("_pack_padded_sequence", _padded_sequences)
kernel("_is_all_true _is_any_true", lambda d: call(d.tensor(d.shape())), dtypes=(torch.bool,))
