"""Random operators that take a generator, and the samplers behind `torch.distributions`."""

from typing import Any

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.op import FLOATS, INTEGERS
from opparity._catalog.written import WIDE, by_schema, kernel

_CONCENTRATION = between(0.5, 8, strict=True, mild=True, grad=False)


def _factory(d: Draw) -> dict[str, Any]:
    """No generator stands for the default one, which is the one that a case seeds."""
    shape = (*d.shape((0, 1), most=6), d.size(0, 8219))
    like = d.tensor(shape, Domain(grad=False, mild=True))
    bounds = {"low": d.pick(0, 1), "high": d.pick(2, 10, 127), "n": d.size(0, 127)}
    return {"size": shape, "self": like, **bounds, "generator": None, "dtype": d.dtype}


def _bound_in_a_tensor(d: Draw) -> dict[str, Any]:
    return _factory(d) | {"high": d.constant(d.pick(2, 10, 127))}


def _trials(d: Draw, each: bool) -> dict[str, Any]:
    x = d.tensor(d.shape(), Domain(grad=False, mild=True))
    chances = d.tensor(d.broadcast(x.shape), between(0, 1, strict=True, grad=False))
    return {"self": x, "p": chances if each else d.pick(0.5, 0.1, 0.9, 0.0, 1.0)}


def _concentrations(d: Draw) -> Arguments:
    return call(d.tensor(d.shape((1, 2), least=1), _CONCENTRATION))


_WHOLE = (*INTEGERS, *FLOATS)
by_schema("rand.generator randn.generator rand_like.generator randn_like.generator", _factory)
by_schema("randint.generator randint.low_generator randperm.generator", _factory, dtypes=_WHOLE)
by_schema("randint_like.generator randint_like.low_generator_dtype", _factory, dtypes=_WHOLE)
by_schema("randint_like.Tensor_generator", _bound_in_a_tensor, dtypes=_WHOLE)
by_schema("bernoulli.Tensor bernoulli_.Tensor", lambda d: _trials(d, each=True))
by_schema("bernoulli.p", lambda d: _trials(d, each=False))
kernel("_standard_gamma _sample_dirichlet", _concentrations, dtypes=WIDE)
