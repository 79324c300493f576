"""Determinants, solvers, factorisations and functions of matrices.

Factors are unique only up to signs, phases and pivots, so a factorisation is judged by what it must satisfy.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.families.matmul import CHAINED
from opparity._catalog.op import FLOATS, INEXACT, declare, op

Function = Callable[..., Any]

# LAPACK may loop for ever or crash on non-finite input.
_MILD = Domain(mild=True)
_INVERTIBLE = Domain(structure="invertible")
_SYMMETRIC = Domain(structure="symmetric")
_DEFINITE = Domain(structure="positive_definite")
_HERMITIAN = {"finite_differences": "the gradient is defined only for changes that keep the matrix Hermitian"}
_MATRIX_ORDERS = ("fro", 1, math.inf, 2, "nuc", -1, -math.inf, -2)


def _batch(d: Draw) -> tuple[int, ...]:
    return d.shape((0, 1, 2), most=257)


def _square(d: Draw, domain: Domain, most: int = 129) -> Tensor:
    """The cost is cubic in the side."""
    side = d.size(most=most)
    return d.tensor((*_batch(d), side, side), domain)


def _rectangle(d: Draw, domain: Domain, least: int = 0) -> Tensor:
    return d.tensor((*_batch(d), d.size(least, 257), d.size(least, 257)), domain)


def _right_side(d: Draw, matrix: Tensor, left: Any = OMIT) -> Tensor:
    sides = (matrix.shape[-2], d.size(most=2051))
    return d.tensor((*d.broadcast(matrix.shape[:-2]), *(sides[::-1] if left is False else sides)), _MILD)


def _gram(x: torch.Tensor) -> torch.Tensor:
    return x.mH @ x


# Determinants and inverses.


def _any_square(d: Draw) -> Arguments:
    """Singular ones too."""
    return call(_square(d, _MILD, most=35))


def _numpy_logdet(x: Any) -> Any:
    sign, size = np.linalg.slogdet(x)
    return np.log(sign) + size


declare("linalg.det det", _any_square, dtypes=INEXACT, numpy=np.linalg.det)
declare("linalg.slogdet slogdet", _any_square, dtypes=INEXACT, numpy=np.linalg.slogdet)
declare("logdet", lambda d: call(_square(d, d.pick(_INVERTIBLE, _MILD), 35)), dtypes=FLOATS, numpy=_numpy_logdet)
declare("linalg.inv inverse", lambda d: call(_square(d, _INVERTIBLE)), dtypes=INEXACT, numpy=np.linalg.inv)


@op("linalg.inv_ex", dtypes=INEXACT, numpy=lambda x, check_errors=False: (np.linalg.inv(x),))
def _inv_ex(d: Draw) -> Arguments:
    return call(_square(d, _INVERTIBLE), check_errors=d.maybe(True, False))


@op("linalg.pinv", dtypes=INEXACT, numpy=np.linalg.pinv)
def _pinv(d: Draw) -> Arguments:
    if d.chance(0.2):
        return call(_square(d, replace(_DEFINITE, grad=False)), hermitian=True)
    return call(_rectangle(d, _INVERTIBLE), rtol=d.maybe(1e-4, 0.0))


@op("linalg.matrix_rank", dtypes=INEXACT, numpy=lambda x, atol, rtol: np.linalg.matrix_rank(x, tol=atol))
def _matrix_rank(d: Draw) -> Arguments:
    # The default threshold depends on the dtype and lies among the rounding errors.
    return call(_rectangle(d, _MILD), atol=d.pick(0.03, 1.3), rtol=0.0)


# Solvers.


def _numpy_solve(a: Any, b: Any, left: bool = True) -> Any:
    if b.shape == a.shape[:-1]:
        return np.linalg.solve(a, b[..., None])[..., 0]
    return np.linalg.solve(a, b) if left else np.linalg.solve(a.mT, b.mT).mT


def _numpy_solve_triangular(a: Any, b: Any, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    triangle = np.triu(a) if upper else np.tril(a)
    triangle = np.where(np.eye(a.shape[-1], dtype=bool) & unitriangular, 1, triangle)
    return np.linalg.solve(triangle, b) if left else np.linalg.solve(triangle.mT, b.mT).mT


@op("linalg.solve", dtypes=INEXACT, numpy=_numpy_solve)
def _solve(d: Draw) -> Arguments:
    matrix = _square(d, _INVERTIBLE)
    if d.chance(0.25):
        return call(matrix, d.tensor(d.pick(matrix.shape[:-1], matrix.shape[-1:]), _MILD))
    left = d.maybe(False, True)
    return call(matrix, _right_side(d, matrix, left), left=left)


@op("linalg.solve_triangular", dtypes=INEXACT, numpy=_numpy_solve_triangular)
def _solve_triangular(d: Draw) -> Arguments:
    left, unit = d.maybe(False, True), d.maybe(True, False)
    # Without its dominant diagonal a triangle's condition number grows exponentially with its side.
    matrix = _square(d, _INVERTIBLE, most=9 if unit else 129)
    return call(matrix, _right_side(d, matrix, left), upper=d.pick(False, True), left=left, unitriangular=unit)


def _on_a_triangle(function: Function, *args: torch.Tensor, **keywords: Any) -> Any:
    """The last argument is a Cholesky factor, whose other triangle must be zero."""
    factor = args[-1].clone()
    return function(*args[:-1], factor.triu_() if keywords.get("upper") else factor.tril_(), **keywords)


def _numpy_unfactored(x: Any, upper: bool = False) -> Any:
    lower = np.triu(x).conj().mT if upper else np.tril(x)
    return lower @ lower.conj().mT


def _numpy_cholesky_solve(b: Any, x: Any, upper: bool = False) -> Any:
    return np.linalg.solve(_numpy_unfactored(x, upper), b)


def _numpy_cholesky_inverse(x: Any, upper: bool = False) -> Any:
    return np.linalg.inv(_numpy_unfactored(x, upper))


@op("cholesky_solve", dtypes=INEXACT, defined_part=_on_a_triangle, numpy=_numpy_cholesky_solve)
def _cholesky_solve(d: Draw) -> Arguments:
    factor = _square(d, _DEFINITE)
    return call(_right_side(d, factor), factor, upper=d.maybe(True, False))


@op("cholesky_inverse", dtypes=FLOATS, defined_part=_on_a_triangle, numpy=_numpy_cholesky_inverse)
def _cholesky_inverse(d: Draw) -> Arguments:
    return call(_square(d, _DEFINITE), upper=d.maybe(True, False))


@op("linalg.lu_solve", dtypes=INEXACT)
def _lu_solve(d: Draw) -> Arguments:
    factors, left = _square(d, _INVERTIBLE, most=9), d.maybe(False, True)
    side = factors.shape[-1]
    swaps = torch.arange(1, side + 1).add(d.pick(0, 1, 2)).clamp(max=side)
    pivots = d.constant(swaps.expand(factors.shape[:-1]), torch.int32)
    return call(factors, pivots, _right_side(d, factors, left), left=left, adjoint=d.maybe(True, False))


def _solution(lstsq: Function, *args: torch.Tensor, **keywords: Any) -> Any:
    """Which other results are filled in depends on the driver, and the default driver on the device."""
    return lstsq(*args, **keywords)[0]


@op(
    "linalg.lstsq",
    fatal=lambda case: case.tensors["y"].numel == 0,
    dtypes=INEXACT,
    defined_part=_solution,
    numpy=lambda a, b, driver=None: np.linalg.pinv(a) @ b,
)
def _lstsq(d: Draw) -> Arguments:
    matrix = _rectangle(d, _INVERTIBLE, least=1)
    right = d.tensor((*matrix.shape[:-1], d.size(1, 257)), _MILD)
    return call(matrix, right, driver=d.maybe("gels", "gelsy", "gelsd", "gelss"))


# Factorisations.


@op("linalg.cholesky", dtypes=INEXACT, numpy=np.linalg.cholesky, limits=_HERMITIAN)
@op("linalg.cholesky_ex", dtypes=INEXACT, numpy=lambda x, **how: (np.linalg.cholesky(x, **how),), limits=_HERMITIAN)
def _cholesky(d: Draw) -> Arguments:
    return call(_square(d, _DEFINITE), upper=d.maybe(True, False))


def _qr_properties(qr: Function, x: torch.Tensor, **keywords: Any) -> Any:
    q, r = qr(x, **keywords)
    return (_gram(r), r.tril(-1)) if keywords.get("mode") == "r" else (q @ r, r.tril(-1), _gram(q.detach()))


@op(
    "linalg.qr",
    dtypes=INEXACT,
    defined_part=_qr_properties,
    numpy=lambda x, mode="": (x.conj().mT @ x if mode == "r" else x,),
)
def _qr(d: Draw) -> Arguments:
    mode = d.maybe("reduced", "complete", "r")
    return call(_rectangle(d, replace(_INVERTIBLE, grad=mode in (OMIT, "reduced"))), mode=mode)


def _svd_properties(svd: Function, x: torch.Tensor, **keywords: Any) -> Any:
    u, s, vh = svd(x, **keywords)
    rank = s.size(-1)
    return s, (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :], _gram(u.detach()), _gram(vh.detach().mH)


def _spectral_domain(d: Draw, domain: Domain) -> Domain:
    """Gradients exist only where the spectrum has no repeats, so any other matrix is checked forward only."""
    return replace(_MILD, grad=False) if d.chance(0.4) else domain


@op("linalg.svd", dtypes=INEXACT, defined_part=_svd_properties, numpy=lambda x, **_: (np.linalg.svdvals(x), x))
def _svd(d: Draw) -> Arguments:
    return call(_rectangle(d, _spectral_domain(d, _INVERTIBLE)), full_matrices=d.maybe(False, True))


@op("linalg.svdvals", dtypes=INEXACT, numpy=np.linalg.svdvals)
def _svdvals(d: Draw) -> Arguments:
    return call(_rectangle(d, _spectral_domain(d, _INVERTIBLE)))


def _eigh_properties(eigh: Function, x: torch.Tensor, **keywords: Any) -> Any:
    values, vectors = eigh(x, **keywords)
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, _gram(vectors.detach())


def _numpy_eigh(x: Any, **keywords: Any) -> Any:
    values, vectors = np.linalg.eigh(x, **keywords)
    return values, (vectors * values[..., None, :]) @ vectors.conj().mT


@op("linalg.eigh", dtypes=INEXACT, defined_part=_eigh_properties, numpy=_numpy_eigh, limits=_HERMITIAN)
@op("linalg.eigvalsh", dtypes=INEXACT, numpy=np.linalg.eigvalsh, limits=_HERMITIAN)
def _eigh(d: Draw) -> Arguments:
    # A matrix that is not symmetric shows whether only the named triangle is read.
    return call(_square(d, _spectral_domain(d, _SYMMETRIC)), UPLO=d.maybe("U", "L"))


def _power_sums(eigvals: Function, x: torch.Tensor) -> Any:
    """Eigenvalues come in any order. The sums of their powers are the traces of the matrix's powers."""
    values = eigvals(x)
    return values.sum(-1), (values * values).sum(-1), (values * values * values).sum(-1)


@op("linalg.eigvals", dtypes=INEXACT, defined_part=_power_sums)
def _eigvals(d: Draw) -> Arguments:
    return call(_square(d, _spectral_domain(d, _INVERTIBLE), most=35))


def _lu_properties(lu: Function, x: torch.Tensor) -> Any:
    permutation, lower, upper = lu(x)
    return permutation @ lower @ upper, lower.triu(), upper.tril(-1)


def _lu_product(lu_factor: Function, x: torch.Tensor) -> Any:
    permutation, lower, upper = torch.lu_unpack(*lu_factor(x))
    return permutation @ lower @ upper


@op("linalg.lu", dtypes=INEXACT, defined_part=_lu_properties, numpy=lambda x: (x,))
@op("linalg.lu_factor", dtypes=INEXACT, defined_part=_lu_product, numpy=lambda x: x)
def _lu(d: Draw) -> Arguments:
    return call(_rectangle(d, _INVERTIBLE))


# Functions of matrices.


def _scipy_expm(x: Any) -> Any:
    from scipy import linalg

    return linalg.expm(x)


@op("matrix_exp linalg.matrix_exp", dtypes=INEXACT, numpy=_scipy_expm)
def _matrix_exp(d: Draw) -> Arguments:
    return call(_square(d, _MILD, most=17))


@op("matrix_power linalg.matrix_power", numpy=np.linalg.matrix_power)
def _matrix_power(d: Draw) -> Arguments:
    power = d.pick(2, 0, 1, 3, 5, *((-1, -2) if d.floating and d.dtype.itemsize > 2 else ()))
    return call(_square(d, _INVERTIBLE if power < 0 else _MILD, most=67), power)


def _numpy_norm(x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    return np.linalg.norm(x, ord, dim, keepdim)


def _matrix_order(d: Draw) -> tuple[Any, Domain]:
    """An order, and the matrices that it can take. Those that need singular values exist in full precision only."""
    spectral = (2, -2, "nuc")
    order = d.pick(*(order for order in _MATRIX_ORDERS if d.dtype.itemsize > 2 or order not in spectral))
    return order, _spectral_domain(d, _INVERTIBLE) if order in spectral else Domain()


@op("linalg.matrix_norm", dtypes=INEXACT, numpy=lambda x, dim=(-2, -1), **how: _numpy_norm(x, dim=dim, **how))
def _matrix_norm(d: Draw) -> Arguments:
    order, domain = _matrix_order(d) if d.chance(0.8) else (OMIT, Domain())
    shape = d.shape((2, 3, 4), least=1, most=2051)
    return call(
        d.tensor(shape, domain), ord=order, dim=d.maybe((-1, -2), (0, 1), (0, -1)), keepdim=d.maybe(True, False)
    )


@op("linalg.norm", dtypes=INEXACT, numpy=_numpy_norm)
def _norm(d: Draw) -> Arguments:
    keepdim = d.maybe(True, False)
    if d.chance(0.35):
        order, domain = _matrix_order(d)
        return call(_rectangle(d, domain, least=1), ord=order, dim=d.pick((-2, -1), (-1, -2)), keepdim=keepdim)
    shape = d.shape((1, 2, 3), least=1)
    if d.chance(0.7):
        return call(d.tensor(shape), ord=d.maybe(1, 0, 3.5, math.inf, -1), dim=d.axis(len(shape)), keepdim=keepdim)
    return call(d.tensor(shape), keepdim=keepdim)


# Products and distances.


def _vectors_of_three(d: Draw) -> tuple[tuple[int, ...], int]:
    batch = d.shape((1, 0, 2))
    position = len(batch) - d.integer(0, len(batch))
    return (*batch[:position], 3, *batch[position:]), position


@op("linalg.cross", numpy=lambda x, y, dim=-1: np.cross(x, y, axis=dim))
def _linalg_cross(d: Draw) -> Arguments:
    shape, dim = _vectors_of_three(d)
    other = tuple(size if axis == dim else 1 for axis, size in enumerate(shape)) if d.chance(0.2) else shape
    return call(d.tensor(shape), d.tensor(other), dim=d.maybe(-1, dim) if dim == len(shape) - 1 else dim)


@op("cross", numpy=lambda x, y, dim: np.cross(x, y, axis=dim))
def _cross(d: Draw) -> Arguments:
    # Leaving `dim` out is deprecated.
    shape, dim = _vectors_of_three(d)
    return call(d.tensor(shape), d.tensor(shape), dim=dim)


def _numpy_cdist(x: Any, y: Any, p: float = 2, compute_mode: str = "") -> Any:
    return np.linalg.norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@op("cdist", dtypes=FLOATS, numpy=_numpy_cdist)
def _cdist(d: Draw) -> Arguments:
    batch, features = _batch(d), d.size(most=8219)
    x, y = (d.tensor((*lead, d.size(most=513), features)) for lead in (batch, d.broadcast(batch)))
    mode = d.maybe("donot_use_mm_for_euclid_dist", "use_mm_for_euclid_dist", "use_mm_for_euclid_dist_if_necessary")
    return call(x, y, p=d.pick(1.0, 2.0, 0.0, 3.5, 0.5, math.inf) if d.chance(0.6) else OMIT, compute_mode=mode)


@op("linalg.multi_dot", numpy=np.linalg.multi_dot)
def _multi_dot(d: Draw) -> Arguments:
    sides = [d.size(most=2051) for _ in range(d.pick(3, 4, 5))]
    shapes: list[tuple[int, ...]] = list(itertools.pairwise(sides))
    shapes[0] = shapes[0][d.chance(0.2) :]
    shapes[-1] = shapes[-1][: 2 - d.chance(0.2)]
    return call([d.tensor(shape, CHAINED) for shape in shapes])
