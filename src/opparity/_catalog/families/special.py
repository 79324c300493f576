"""`torch.special`, and the gamma and Bessel functions that `torch` has under its own name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from opparity._cases.case import ANY, Domain
from opparity._cases.draw import Arguments, Draw, at_least, between, call
from opparity._catalog.families.binary import binary, operands
from opparity._catalog.families.unary import scipy_special as scipy
from opparity._catalog.families.unary import unary
from opparity._catalog.op import FLOATS, INTEGERS, REAL, declare, op

_unary = partial(unary, family="special")
_binary = partial(binary, dtypes=REAL, family="special")

_unary("special.erf", numpy=scipy("erf"))
_unary("special.erfc", numpy=scipy("erfc"))
_unary("special.erfcx", numpy=scipy("erfcx"))
_unary("special.erfinv", between(-1, 1), numpy=scipy("erfinv"))
_unary("special.ndtr", numpy=scipy("ndtr"))
_unary("special.log_ndtr", numpy=scipy("log_ndtr"))
_unary("special.ndtri", between(0, 1), numpy=scipy("ndtri"))

_unary("special.exp2", numpy=np.exp2)
_unary("special.expm1", numpy=np.expm1)
_unary("special.expit", numpy=scipy("expit"))
_unary("special.log1p", at_least(-1), numpy=np.log1p)
_unary("special.logit", between(0, 1), {"eps": (1e-6, 0.25, 0.0, None)}, numpy=scipy("logit"))
_unary("special.entr", at_least(0), numpy=scipy("entr"))
_unary("special.sinc", numpy=np.sinc)
_unary("special.round", keywords={"decimals": (0, 1, 3, -1)}, numpy=np.round)
_binary("special.xlogy", right=at_least(0), scalars="either", numpy=scipy("xlogy"))
_binary("special.xlog1py", right=at_least(-1), scalars="either", numpy=scipy("xlog1py"))

_unary("i0 special.i0", numpy=scipy("i0"))
_unary("special.i0e", numpy=scipy("i0e"))
_unary("special.i1", numpy=scipy("i1"))
_unary("special.i1e", numpy=scipy("i1e"))
_unary("special.bessel_j0", numpy=scipy("j0"))
_unary("special.bessel_j1", numpy=scipy("j1"))
_unary("special.bessel_y0", at_least(0), numpy=scipy("y0"))
_unary("special.bessel_y1", at_least(0), numpy=scipy("y1"))
_unary("special.modified_bessel_i0", numpy=scipy("i0"))
_unary("special.modified_bessel_i1", numpy=scipy("i1"))
_unary("special.modified_bessel_k0", at_least(0), numpy=scipy("k0"))
_unary("special.modified_bessel_k1", at_least(0), numpy=scipy("k1"))
_unary("special.scaled_modified_bessel_k0", at_least(0), numpy=scipy("k0e"))
_unary("special.scaled_modified_bessel_k1", at_least(0), numpy=scipy("k1e"))
_unary("special.spherical_bessel_j0", numpy=lambda x: scipy("spherical_jn")(0, x))
_unary("special.airy_ai", numpy=lambda x: scipy("airy")(x)[0])

_unary("lgamma special.gammaln", numpy=scipy("gammaln"))
_unary("digamma special.digamma special.psi", numpy=scipy("psi"))

# The incomplete gamma functions have no derivative in their first operand.
_SHAPE = at_least(0, grad=False)
_binary("igamma special.gammainc", _SHAPE, at_least(0), numpy=scipy("gammainc"))
_binary("igammac special.gammaincc", _SHAPE, at_least(0), numpy=scipy("gammaincc"))

# The series of zeta steps q up to 9 one unit at a time, so a huge negative q would never return.
_ZETA_SHIFT = at_least(0, strict=True)
_NO_HALVES = (torch.float32, torch.float64, *INTEGERS)
_binary("special.zeta", at_least(1, grad=False), _ZETA_SHIFT, "either", dtypes=_NO_HALVES, numpy=scipy("zeta"))


@op("polygamma special.polygamma", numpy=scipy("polygamma"), limits={"inplace": "polygamma_ takes the order second."})
def polygamma(d: Draw) -> Arguments:
    order = d.pick(1, 0, 2, 3, 5)
    return call(order, d.tensor(d.shape(), d.pick(at_least(0), ANY) if order < 2 else at_least(-100, strict=True)))


@op("mvlgamma special.multigammaln", numpy=scipy("multigammaln"))
def mvlgamma(d: Draw) -> Arguments:
    dimension = d.pick(1, 2, 3, 5)
    # The manual defines it only above the bound, so the least value is one that the dtype can tell from that.
    least = (dimension - 1) / 2 * (1 + torch.finfo(d.dtype if d.floating else torch.float32).eps)
    return call(d.tensor(d.shape(), at_least(least, strict=True, nonzero=True)), dimension)


def _polynomial(name: str, x: Domain, reference: Callable[..., Any]) -> None:
    """The work grows with the degree, so that is bounded."""
    degree = between(0, 12, strict=True, grad=False)

    def generate(d: Draw) -> Arguments:
        return call(*operands(d, x, degree, "either"))

    def numpy(x: Any, n: Any) -> Any:
        return reference(np.asarray(n).astype(int), np.asarray(x, float))

    declare(f"special.{name}", generate, dtypes=FLOATS, numpy=numpy)


def _chebyshev_v(n: Any, x: Any) -> Any:
    return scipy("eval_chebyu")(n, x) - scipy("eval_chebyu")(n - 1, x)


def _chebyshev_w(n: Any, x: Any) -> Any:
    return scipy("eval_chebyu")(n, x) + scipy("eval_chebyu")(n - 1, x)


_UNIT, _SHIFTED, _LINE = between(-1, 1, grad=False), between(0, 1, grad=False), Domain(grad=False)
_polynomial("chebyshev_polynomial_t", _UNIT, scipy("eval_chebyt"))
_polynomial("chebyshev_polynomial_u", _UNIT, scipy("eval_chebyu"))
_polynomial("chebyshev_polynomial_v", _UNIT, _chebyshev_v)
_polynomial("chebyshev_polynomial_w", _UNIT, _chebyshev_w)
_polynomial("shifted_chebyshev_polynomial_t", _SHIFTED, scipy("eval_sh_chebyt"))
_polynomial("shifted_chebyshev_polynomial_u", _SHIFTED, scipy("eval_sh_chebyu"))
_polynomial("shifted_chebyshev_polynomial_v", _SHIFTED, lambda n, x: _chebyshev_v(n, 2 * x - 1))
_polynomial("shifted_chebyshev_polynomial_w", _SHIFTED, lambda n, x: _chebyshev_w(n, 2 * x - 1))
_polynomial("hermite_polynomial_h", _LINE, scipy("eval_hermite"))
_polynomial("hermite_polynomial_he", _LINE, scipy("eval_hermitenorm"))
_polynomial("laguerre_polynomial_l", _LINE, scipy("eval_laguerre"))
_polynomial("legendre_polynomial_p", _UNIT, scipy("eval_legendre"))
