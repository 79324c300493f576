"""Operators that draw random numbers."""

from typing import Any, Unpack

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import FLOATS, INEXACT, INTEGERS, Options, declare, op

_PROBABILITY = between(0, 1, strict=True, grad=False)
_OVERWRITTEN = Domain(written=True, mild=True)
_SHAPE_ONLY = Domain(grad=False, mild=True)
_NOT_BY_THE_NAME = {"inplace": "the method of that name with an underscore takes other arguments"}


def _dropout(names: str, ranks: tuple[int, ...]) -> None:
    def generate(d: Draw) -> Arguments:
        inplace = d.maybe(False, True)
        # The alpha forms are off by default, so leaving `training` out as often as other keywords would test little.
        training = True if d.chance(0.6) else d.maybe(True, False)
        x = d.tensor(d.shape(ranks), Domain(written=bool(inplace)))
        return call(x, p=d.maybe(0.5, 0.1, 0.25, 0.9, 0.0, 0, 1.0), training=training, inplace=inplace)

    declare([f"nn.functional.{name}" for name in names.split()], generate, dtypes=FLOATS)


_dropout("dropout alpha_dropout", (1, 2, 3, 4, 0))
_dropout("dropout1d", (2, 3))
_dropout("dropout2d", (4,))
_dropout("dropout3d", (4, 5))
_dropout("feature_alpha_dropout", (2, 3, 4, 5))


def _slopes(d: Draw) -> dict[str, Any]:
    training = True if d.chance(0.7) else d.maybe(True, False)
    return {"lower": d.maybe(0.1, 0.0, 0.3), "upper": d.maybe(0.4, 1.0, 0.9), "training": training}


@op("nn.functional.rrelu", dtypes=FLOATS)
def _rrelu(d: Draw) -> Arguments:
    inplace = d.maybe(False, True)
    return call(d.tensor(d.shape(), Domain(written=bool(inplace))), **_slopes(d), inplace=inplace)


@op("nn.functional.rrelu_", dtypes=FLOATS)
def _rrelu_in_place(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), Domain(written=True)), **_slopes(d))


@op("nn.functional.gumbel_softmax", dtypes=FLOATS)
def _gumbel_softmax(d: Draw) -> Arguments:
    x = d.tensor(d.shape((1, 2, 3, 4), least=1))
    return call(x, tau=d.maybe(1, 0.5, 2.5), hard=d.maybe(False, True), dim=d.maybe(d.axis(x.ndim)))


@op("bernoulli", dtypes=FLOATS, limits=_NOT_BY_THE_NAME)
def _bernoulli(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _PROBABILITY))


@op("multinomial", dtypes=FLOATS)
def _multinomial(d: Draw) -> Arguments:
    replacement = d.maybe(False, True)
    shape = (*d.shape((0, 1), least=1, most=64), d.size(1, 1025))
    samples = d.size(1, 4200) if replacement else d.integer(1, shape[-1])
    # Without replacement, fewer positive weights than samples leave the rest undefined.
    weights = between(0, 8, strict=True, mild=True, nonzero=True, grad=False)
    return call(d.tensor(shape, weights), samples, replacement=replacement)


@op("normal", dtypes=FLOATS, limits=_NOT_BY_THE_NAME | {"method": "tensors have no such method"})
def _normal(d: Draw) -> Arguments:
    shape = d.shape()
    mean, std = d.tensor(shape, _SHAPE_ONLY), d.tensor(shape, between(0, 8, strict=True, mild=True, grad=False))
    form = d.pick("tensors", "mean", "std", "numbers")
    if form == "numbers":
        return call(d.pick(0.0, 2, -1.5), d.pick(1.0, 3, 0.25), shape, dtype=d.dtype)
    return call(d.pick(0.0, 2, -1.5) if form == "std" else mean, d.pick(1.0, 3, 0.25) if form == "mean" else std)


@op("poisson", dtypes=FLOATS)
def _poisson(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), between(0, 200, strict=True, grad=False)))


@op("binomial", dtypes=FLOATS)
def _binomial(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 0), most=300)
    return call(d.constant(torch.full(shape, d.pick(1, 5, 40, 0)), d.dtype), d.tensor(shape, _PROBABILITY))


def _size(d: Draw, separate: bool) -> tuple[Any, ...]:
    """The arguments that give a shape. No tensor has it, so nothing else bounds the result."""
    shape = (*d.shape((0, 1, 2), most=6), *d.shape((1, 0), most=8219))
    spelling = d.pick(tuple, list, torch.Size, *[None] * separate)
    return (spelling(shape),) if spelling else shape or ((),)


@op("rand randn", dtypes=INEXACT)
def _factory(d: Draw) -> Arguments:
    return call(*_size(d, True), dtype=d.dtype, requires_grad=d.maybe(False, True))


@op("rand_like randn_like", dtypes=INEXACT)
def _factory_like(d: Draw) -> Arguments:
    formats = d.maybe(torch.preserve_format, torch.contiguous_format)
    x = d.tensor(d.shape(), _SHAPE_ONLY)
    return call(x, dtype=d.maybe(d.other_dtype()), requires_grad=d.maybe(False, True), memory_format=formats)


def _bounds(d: Draw) -> tuple[int, ...]:
    """`high`, or `low` and `high`, within what the dtype holds exactly."""
    wide = [(2**31 - 2, 2**31 + 3), (0, 2**40)] * (d.dtype in (torch.int64, torch.float64))
    return d.pick((2,), (10,), (3, 7), (1,), (0, 127), *[(-4, 3)] * d.dtype.is_signed, *wide)


@op("randint", dtypes=(*INTEGERS, *FLOATS))
def _randint(d: Draw) -> Arguments:
    return call(*_bounds(d), *_size(d, False), dtype=d.maybe(d.dtype) if d.dtype == torch.int64 else d.dtype)


@op("randint_like", dtypes=(*INTEGERS, *FLOATS))
def _randint_like(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _SHAPE_ONLY), *_bounds(d))


@op("randperm", dtypes=(*INTEGERS, *FLOATS))
def _randperm(d: Draw) -> Arguments:
    count = d.size(0, 127 if d.dtype.itemsize <= 2 else 2**20)
    return call(count, dtype=d.maybe(d.dtype) if d.dtype == torch.int64 else d.dtype)


def _filler(name: str, keywords: Keywords, **options: Unpack[Options]) -> None:
    def generate(d: Draw) -> Arguments:
        return call(d.tensor(d.shape(), _OVERWRITTEN), **optional(d, keywords))

    declare(f"Tensor.{name}", generate, **options)


_filler("normal_", {"mean": (0.0, 2, -1.5), "std": (1.0, 3, 0.25)}, dtypes=INEXACT)
_filler("exponential_", {"lambd": (1.0, 2, 0.25)}, dtypes=FLOATS)
_filler("log_normal_", {"mean": (0.0, 1, -1.5), "std": (1.0, 0.25)}, dtypes=FLOATS)
_filler("cauchy_", {"median": (0.0, 2, -1.5), "sigma": (1.0, 3, 0.25)}, dtypes=FLOATS)
_filler("bernoulli_", {"p": (0.5, 0.1, 0.9, 0.0, 1.0)}, dtypes=(*FLOATS, *INTEGERS, torch.bool))


@op("Tensor.uniform_", dtypes=INEXACT)
def _uniform(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _OVERWRITTEN), *d.pick((), (0.0, 2.0), (-1, 1), (3, 3.5), (2, 2)))


@op("Tensor.geometric_", dtypes=(*FLOATS, torch.int64, torch.int32))
def _geometric(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _OVERWRITTEN), d.pick(0.5, 0.1, 0.9))


@op("Tensor.random_", dtypes=(*INTEGERS, *FLOATS))
def _random(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _OVERWRITTEN), *(() if d.chance(0.15) else _bounds(d)))
