"""The pointwise activations of `nn.functional`."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.families.unary import scipy_special
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import FLOATS, Options, declare, op

Parameters = Callable[[Draw], Arguments]

_expit, _ndtr = scipy_special("expit"), scipy_special("ndtr")


def _activation(
    name: str, parameters: Keywords | Parameters | None = None, inplace: bool = True, **options: Unpack[Options]
) -> None:
    """`inplace` says whether the function has that keyword. A name that ends in `_` always works in place."""

    def generate(d: Draw) -> Arguments:
        shape = d.shape()
        rest = parameters(d) if callable(parameters) else call(**optional(d, parameters))
        always = name.endswith("_")
        flag = {"inplace": d.maybe(False, True)} if inplace and not always else {}
        x = d.tensor(shape, Domain(written=always or bool(flag.get("inplace"))))
        return call(x, *rest.args, **rest.kwargs, **flag)

    if reference := options.get("numpy"):
        options["numpy"] = lambda *args, inplace=False, **kwargs: reference(*args, **kwargs)
    declare(f"nn.functional.{name}", generate, **options)


def _both_spellings(name: str, parameters: Keywords | Parameters | None = None, **options: Unpack[Options]) -> None:
    _activation(name, parameters, **options)
    _activation(f"{name}_", parameters, **options)


def _threshold(d: Draw) -> Arguments:
    return call(d.scalar(), d.scalar())


def _bounds(d: Draw) -> Arguments:
    """Unsigned tensors reject the default lower bound."""
    if not d.dtype.is_signed:
        return call(min_val=d.pick(0, 1), max_val=d.maybe(2, 6))
    lows, highs = ((0.0, -0.5, 1.0), (6.0, 2.5, 1.0)) if d.floating else ((), ())
    return call(min_val=d.maybe(0, -2, *lows), max_val=d.maybe(2, 6, *highs))


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    return x * (_expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else _ndtr(x))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_ALPHAS = {"alpha": (1.0, 2, 0.5, -1.5)}
_SHRINK = {"lambd": (0.5, 1, 0, 0.0, 0.3, 2.5)}

_both_spellings("relu", numpy=lambda x: np.maximum(x, 0))
_both_spellings("threshold", _threshold, numpy=lambda x, threshold, value: np.where(x <= threshold, value, x))
_both_spellings("hardtanh", _bounds, numpy=lambda x, min_val=-1, max_val=1: np.clip(x, min_val, max_val))
_both_spellings("elu", {"alpha": (1.0, 2, 0.5, 0, -1.5)}, numpy=_elu)
_both_spellings("celu", _ALPHAS, numpy=lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)))
_both_spellings("selu", numpy=lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA))
_both_spellings(
    "leaky_relu",
    {"negative_slope": (0.2, 0, 0.0, 1, 2.5, -0.5)},
    numpy=lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
)

_activation("relu6", numpy=lambda x: np.clip(x, 0, 6))
_activation("silu", numpy=lambda x: x * _expit(x))
_activation("mish", numpy=lambda x: x * np.tanh(np.logaddexp(0, x)))
_activation("hardsigmoid", numpy=lambda x: np.clip(x + 3, 0, 6) / 6)
_activation("hardswish", numpy=lambda x: x * np.clip(x + 3, 0, 6) / 6)

_activation("gelu", {"approximate": ("none", "tanh")}, inplace=False, numpy=_gelu)
_activation("softplus", {"beta": (2, 1.0, 0.5, 10, -1), "threshold": (20, 1, 5.0, 0)}, inplace=False, numpy=_softplus)
_activation("hardshrink", _SHRINK, inplace=False, numpy=lambda x, lambd=0.5: np.where(abs(x) > lambd, x, 0))
_activation("softshrink", _SHRINK, inplace=False, numpy=lambda x, lambd=0.5: x - np.clip(x, -lambd, lambd))
_activation("tanhshrink", inplace=False, numpy=lambda x: x - np.tanh(x))
_activation("softsign", inplace=False, numpy=lambda x: x / (1 + abs(x)))
_activation("logsigmoid", inplace=False, numpy=lambda x: -np.logaddexp(0, -x))
_activation("tanh", inplace=False, numpy=np.tanh)
_activation("sigmoid", inplace=False, numpy=_expit)


def _prelu(x: Any, weight: Any) -> Any:
    return np.where(x > 0, x, x * weight.reshape((-1,) + (1,) * (x.ndim - 2) if x.ndim else ()))


@op("nn.functional.prelu", dtypes=FLOATS, numpy=_prelu)
def prelu(d: Draw) -> Arguments:
    shape = d.shape((2, 1, 3, 4, 5, 0))
    return call(d.tensor(shape), d.tensor(d.pick(shape[1:2] or (1,), (1,), shape[1:2], ())))


def _glu(x: Any, dim: int = -1) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * _expit(gate)


@op("nn.functional.glu", dtypes=FLOATS, numpy=_glu)
def glu(d: Draw) -> Arguments:
    shape = list(d.shape((1, 2, 3, 4)))
    dim = d.maybe(d.axis(len(shape)))
    shape[dim if isinstance(dim, int) else -1] *= 2
    return call(d.tensor(shape), dim=dim)
