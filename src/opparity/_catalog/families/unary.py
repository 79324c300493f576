"""Pointwise functions of one tensor."""

import importlib
import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from opparity._cases.case import ANY, Domain
from opparity._cases.draw import Arguments, Draw, at_least, between, call
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import COMPLEX, Options, declare, op


def unary(names: str, domain: Domain = ANY, keywords: Keywords | None = None, **options: Unpack[Options]) -> None:
    """Declare pointwise functions of one tensor. `keywords` lists the values of each optional argument."""

    def generate(d: Draw) -> Arguments:
        return call(d.tensor(d.shape(), domain), **optional(d, keywords))

    declare(names, generate, **options)


def scipy_special(name: str) -> Callable[..., Any]:
    """A function of `scipy.special`, imported when first called so that the catalog loads quickly."""
    return lambda *args, **kwargs: getattr(importlib.import_module("scipy.special"), name)(*args, **kwargs)


unary("abs absolute", numpy=np.abs)
unary("neg negative", numpy=np.negative)
unary("positive", numpy=np.positive)
unary("sign sgn", numpy=np.sign)
unary("square", numpy=np.square)
unary("reciprocal", numpy=lambda x: 1 / x)
unary("sqrt", at_least(0), numpy=np.sqrt)
unary("rsqrt", at_least(0), numpy=lambda x: 1 / np.sqrt(x))

unary("exp", numpy=np.exp)
unary("exp2", numpy=np.exp2)
unary("expm1", numpy=np.expm1)
unary("log", at_least(0), numpy=np.log)
unary("log2", at_least(0), numpy=np.log2)
unary("log10", at_least(0), numpy=np.log10)
unary("log1p", at_least(-1), numpy=np.log1p)
unary("sigmoid", numpy=scipy_special("expit"))
unary("logit", between(0, 1), {"eps": (1e-6, 0.25, 0.0, None)}, numpy=scipy_special("logit"))
unary("erf", numpy=scipy_special("erf"))
unary("erfc", numpy=scipy_special("erfc"))
unary("erfinv", between(-1, 1), numpy=scipy_special("erfinv"))

unary("sin", numpy=np.sin)
unary("cos", numpy=np.cos)
unary("tan", numpy=np.tan)
unary("sinc", numpy=np.sinc)
unary("asin arcsin", between(-1, 1), numpy=np.arcsin)
unary("acos arccos", between(-1, 1), numpy=np.arccos)
unary("atan arctan", numpy=np.arctan)
unary("deg2rad", numpy=np.deg2rad)
unary("rad2deg", numpy=np.rad2deg)

unary("sinh", numpy=np.sinh)
unary("cosh", numpy=np.cosh)
unary("tanh", numpy=np.tanh)
unary("asinh arcsinh", numpy=np.arcsinh)
unary("acosh arccosh", at_least(1), numpy=np.arccosh)
unary("atanh arctanh", between(-1, 1), numpy=np.arctanh)

unary("floor", numpy=np.floor)
unary("ceil", numpy=np.ceil)
unary("trunc fix", numpy=np.trunc)
unary("frac", numpy=lambda x: np.modf(x)[0])
unary("round", keywords={"decimals": (0, 1, 3, -1)}, numpy=np.round)
# Every exponent satisfies the definition at an infinity or a NaN, and C leaves it unspecified.
unary("frexp", Domain(finite=True), numpy=np.frexp)

unary("real", numpy=np.real)
unary("imag", dtypes=COMPLEX, numpy=np.imag)
# PyTorch gives a real -0.0 the angle 0, and NumPy gives it pi.
unary("angle", numpy=lambda x: np.angle(x if np.iscomplexobj(x) else x + 0.0))
unary("conj conj_physical", numpy=np.conj)
unary("resolve_conj resolve_neg", numpy=np.copy)

unary("isnan", numpy=np.isnan)
unary("isinf", numpy=np.isinf)
unary("isposinf", numpy=np.isposinf)
unary("isneginf", numpy=np.isneginf)
unary("isfinite", numpy=np.isfinite)
unary("isreal", numpy=np.isreal)
unary("signbit", numpy=np.signbit)


@op("nan_to_num")
def nan_to_num(d: Draw) -> Arguments:
    replaced = Domain(also=(math.nan, math.inf, -math.inf)) if d.dtype.is_floating_point else ANY
    keywords = {"nan": (1.0, 0, -2.5, None), "posinf": (100.0, 0, 0.0, None), "neginf": (-100.0, 0, 0.0, None)}
    return call(d.tensor(d.shape(), replaced), **optional(d, keywords))
