"""Loss functions and distances."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
import torch

from opparity._cases.case import ANY, Case, Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, at_least, between, call
from opparity._catalog.keywords import Keywords, optional
from opparity._catalog.op import FLOATS, INEXACT, Options, declare, op
from opparity._catalog.windows import batch, room

_SIGNS = Domain(structure="sign", grad=False)
_WEIGHTS = at_least(0, grad=False, also=(0,))
_PROBABILITIES = between(0, 1, strict=True, also=(0, 1))
_MARGINS = (0.5, 0.0, 2.0, -0.25)
_ORDERS = (1.0, 2, 3.5, math.inf, 0.5)


def _reduction(d: Draw, *more: str) -> Any:
    """Given more often than other keywords, since `none` hides least."""
    return d.pick("none", "sum", "none", *more) if d.chance(0.5) else d.maybe("mean")


def _weights(d: Draw, shape: Sequence[int]) -> Any:
    return d.maybe(True) and d.tensor(shape, _WEIGHTS)


def _reduced(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy reference, from the formula for each element."""

    def reference(*args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
        losses = formula(*args, **kwargs)
        return losses if reduction == "none" else getattr(np, reduction)(losses)

    return reference


def loss(names: str, target: Domain = ANY, keywords: Keywords | None = None, **options: Unpack[Options]) -> None:
    """Declare losses of an input and a target of one shape. `keywords` lists the values of each optional argument."""

    def generate(d: Draw) -> Arguments:
        shape = d.shape()
        return call(d.tensor(shape), d.tensor(shape, target), **optional(d, keywords), reduction=_reduction(d))

    declare(names, generate, **options)


def _smooth_l1(x: Any, y: Any, beta: float = 1.0) -> Any:
    return np.where(abs(x - y) < beta, (x - y) ** 2 / (2 * beta or 1), abs(x - y) - beta / 2)


def _hinge(x: Any, y: Any, margin: float = 1.0) -> Any:
    return np.where(y == 1, x, np.maximum(margin - x, 0))


def _logistic(x: Any, y: Any, weight: Any = 1, pos_weight: Any = 1) -> Any:
    return weight * (pos_weight * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x))


def _binary(x: Any, y: Any, weight: Any = 1) -> Any:
    return -weight * (y * np.maximum(np.log(x), -100) + (1 - y) * np.maximum(np.log1p(-x), -100))


loss("F.smooth_l1_loss", keywords={"beta": (0.5, 2.0, 0.0, 0)}, dtypes=FLOATS, numpy=_reduced(_smooth_l1))
loss("F.soft_margin_loss", _SIGNS, dtypes=FLOATS, numpy=_reduced(lambda x, y: np.logaddexp(0, -x * y)))
loss("F.hinge_embedding_loss", _SIGNS, {"margin": _MARGINS}, dtypes=FLOATS, numpy=_reduced(_hinge))


@op("F.l1_loss", dtypes=INEXACT, numpy=_reduced(lambda x, y: abs(x - y)))
@op("F.mse_loss", dtypes=FLOATS, numpy=_reduced(lambda x, y: (x - y) ** 2))
def regression_loss(d: Draw) -> Arguments:
    shape = d.shape()
    weight = OMIT if d.dtype.is_complex else _weights(d, shape)
    return call(d.tensor(shape), d.tensor(shape), reduction=_reduction(d), weight=weight)


@op("F.huber_loss", dtypes=FLOATS, numpy=_reduced(lambda x, y, delta=1.0: delta * _smooth_l1(x, y, delta)))
def huber_loss(d: Draw) -> Arguments:
    made = regression_loss(d)
    return call(*made.args, **made.kwargs, delta=d.maybe(0.5, 2.0, 0.1))


def _labels(d: Draw, shape: Sequence[int]) -> Tensor:
    """Exact zeros and ones, as classifiers have, or probabilities."""
    if not d.chance(0.4):
        return d.tensor(shape, _PROBABILITIES)
    generator = torch.Generator().manual_seed(d.integer(0, 99))
    return d.constant(torch.randint(2, tuple(shape), generator=generator, device="cpu"), d.dtype)


@op("F.binary_cross_entropy", dtypes=FLOATS, numpy=_reduced(_binary))
def binary_cross_entropy(d: Draw) -> Arguments:
    shape = d.shape()
    weight = _weights(d, d.broadcast(shape))
    return call(d.tensor(shape, _PROBABILITIES), _labels(d, shape), weight=weight, reduction=_reduction(d))


@op("F.binary_cross_entropy_with_logits", dtypes=FLOATS, numpy=_reduced(_logistic))
def binary_cross_entropy_with_logits(d: Draw) -> Arguments:
    shape = d.shape()
    weight, positive = _weights(d, d.broadcast(shape)), _weights(d, shape[-1:])
    return call(d.tensor(shape), _labels(d, shape), weight=weight, reduction=_reduction(d), pos_weight=positive)


@op("F.multilabel_soft_margin_loss", dtypes=FLOATS, numpy=_reduced(lambda *a, **k: _logistic(*a, **k).mean(-1)))
def multilabel_soft_margin_loss(d: Draw) -> Arguments:
    shape = (*batch(d), d.size(1))
    return call(d.tensor(shape), _labels(d, shape), weight=_weights(d, shape[-1:]), reduction=_reduction(d))


@op("F.poisson_nll_loss", dtypes=FLOATS)
def poisson_nll_loss(d: Draw) -> Arguments:
    shape, log_input = d.shape(), d.maybe(False, True)
    rate = d.tensor(shape, at_least(0) if log_input is False else ANY)
    keywords = {"log_input": log_input, "full": d.maybe(True, False), "eps": d.maybe(0.5, 1e-3)}
    return call(rate, d.tensor(shape, at_least(0, also=(0, 1))), **keywords, reduction=_reduction(d))


@op("F.gaussian_nll_loss", dtypes=FLOATS)
def gaussian_nll_loss(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3))
    spread = d.pick(shape, shape[:-1], (*shape[:-1], 1), None)
    variance = d.pick(2.0, 0.25) if spread is None else d.tensor(spread, at_least(0, strict=True))
    keywords = {"full": d.maybe(True, False), "eps": d.maybe(0.5, 1e-3)}
    return call(d.tensor(shape), d.tensor(shape), variance, **keywords, reduction=_reduction(d))


@op("F.kl_div", dtypes=FLOATS)
def kl_div(d: Draw) -> Arguments:
    shape, log_target = d.shape(), d.maybe(True, False)
    target = d.tensor(shape, Domain(high=0) if log_target else _PROBABILITIES)
    return call(d.tensor(shape, Domain(high=0)), target, reduction=_reduction(d, "batchmean"), log_target=log_target)


def _scores(d: Draw) -> tuple[int, ...]:
    """The shape of class scores: (C), (N, C) or (N, C, ...)."""
    leading, classes = batch(d), d.size(1)
    return (*leading, classes, *(d.shape((1, 2, 3), least=1) if leading and d.chance(0.4) else ()))


def _classified(d: Draw, shape: Sequence[int]) -> tuple[Tensor, dict[str, Any]]:
    """Class indices, among which the ignored one really occurs, and the keywords that go with them."""
    classes = shape[len(shape) > 1]
    ignored = d.maybe(0, classes - 1, -1, classes, classes + 250)
    target = d.indices((*shape[:1], *shape[2:])[: len(shape) - 1], classes, also=[-100 if ignored is OMIT else ignored])
    return target, {"weight": _weights(d, (classes,)), "ignore_index": ignored, "reduction": _reduction(d)}


@op("F.nll_loss", dtypes=FLOATS)
def nll_loss(d: Draw) -> Arguments:
    shape = _scores(d)
    target, keywords = _classified(d, shape)
    return call(d.tensor(shape), target, **keywords)


@op("F.cross_entropy", dtypes=FLOATS)
def cross_entropy(d: Draw) -> Arguments:
    shape = _scores(d)
    if d.chance(0.3):
        target = d.tensor(shape, Domain(structure="simplex") if len(shape) < 3 and d.chance(0.6) else _PROBABILITIES)
        keywords = {"weight": _weights(d, (shape[len(shape) > 1],)), "reduction": _reduction(d)}
    else:
        target, keywords = _classified(d, shape)
    return call(d.tensor(shape), target, **keywords, label_smoothing=d.maybe(0.1, 0.5, 1.0, 0.0))


@op("F.linear_cross_entropy", dtypes=FLOATS)
def linear_cross_entropy(d: Draw) -> Arguments:
    leading, width = batch(d), d.size(1)
    classes = d.size(1, min(room(*leading), room(*leading, width, budget=3_000_000)))
    target, keywords = _classified(d, (*leading, classes))
    keywords |= {"linear_bias": d.maybe(True) and d.tensor((classes,)), "label_smoothing": d.maybe(0.1, 0.5)}
    return call(d.tensor((*leading, width)), d.tensor((classes, width)), target, **keywords)


def _has_empty_batch(case: Case) -> bool:
    """The mean over it returns uninitialised memory."""
    return case.tensors["x"].numel == 0


@op("F.multi_margin_loss", dtypes=FLOATS, fatal=_has_empty_batch)
def multi_margin_loss(d: Draw) -> Arguments:
    leading, classes = batch(d), d.size(1)
    keywords = {"p": d.maybe(2, 1), "margin": d.maybe(*_MARGINS), "weight": _weights(d, (classes,))}
    return call(d.tensor((*leading, classes)), d.indices(leading, classes), **keywords, reduction=_reduction(d))


@op("F.multilabel_margin_loss", dtypes=FLOATS, fatal=_has_empty_batch)
def multilabel_margin_loss(d: Draw) -> Arguments:
    leading = batch(d)
    shape = (*leading, d.size(1, math.isqrt(room(*leading, budget=5_000_000))))
    return call(d.tensor(shape), d.indices(shape, shape[-1], also=[-1]), reduction=_reduction(d))


_THROUGH_SOFTMAX = "The gradient is defined for the logits behind log_softmax, so it is not the derivative."


@op("F.ctc_loss", dtypes=FLOATS, limits={"finite_differences": _THROUGH_SOFTMAX})
def ctc_loss(d: Draw) -> Arguments:
    leading = () if d.chance(0.2) else (d.size(1, 300),)
    rows = math.prod(leading)
    steps, classes = d.size(1, room(rows, budget=5_000)), d.size(2)
    longest, blank = d.size(1, min(steps, 130)), d.maybe(classes - 1, 0)
    read = [steps - d.integer(0, steps // 2) * (row > 0) for row in range(min(rows, 4))]
    spelled = [longest - d.integer(0, longest) for _ in read]
    input_lengths, target_lengths = ([some[row % 4] for row in range(rows)] for some in (read, spelled))
    labels = between(0, classes - 2, strict=True) if blank else between(1, classes - 1, strict=True)
    shape = (sum(target_lengths),) if not leading or d.chance(0.3) else (*leading, longest)
    spell: Any = d.pick(d.constant, tuple) if leading else lambda values: d.constant(values[0])
    return call(
        d.tensor((steps, *leading, classes), Domain(structure="log_simplex")),
        d.tensor(shape, labels, d.pick(torch.int64, torch.int32)),
        spell(input_lengths),
        spell(target_lengths),
        blank=blank,
        reduction=_reduction(d),
        zero_infinity=d.maybe(True, False),
    )


@op("F.margin_ranking_loss", dtypes=FLOATS, numpy=_reduced(lambda a, b, y, margin=0: (y * (b - a) + margin).clip(0)))
def margin_ranking_loss(d: Draw) -> Arguments:
    shape = d.shape()
    operands = d.tensor(shape), d.tensor(shape), d.tensor(shape, _SIGNS)
    return call(*operands, margin=d.maybe(*_MARGINS), reduction=_reduction(d))


@op("F.cosine_embedding_loss", dtypes=FLOATS)
def cosine_embedding_loss(d: Draw) -> Arguments:
    shape = (*batch(d), d.size(1))
    operands = d.tensor(shape), d.tensor(shape), d.tensor(shape[:-1], _SIGNS)
    return call(*operands, margin=d.maybe(0.5, 0, -0.5), reduction=_reduction(d))


@op("F.triplet_margin_with_distance_loss", dtypes=FLOATS)
def triplet_loss(d: Draw) -> Arguments:
    shape = (*batch(d), d.size(1))
    keywords = {"margin": d.maybe(0.5, 2.0), "swap": d.maybe(True, False), "reduction": _reduction(d)}
    return call(d.tensor(shape), d.tensor(shape), d.tensor(shape), **keywords)


@op("F.triplet_margin_loss", dtypes=FLOATS)
def triplet_margin_loss(d: Draw) -> Arguments:
    made = triplet_loss(d)
    return call(*made.args, **made.kwargs, p=d.maybe(*_ORDERS), eps=d.maybe(0.5, 0.0))


def _numpy_distance(x: Any, y: Any, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Any:
    return np.linalg.norm(x - y + eps, p, -1, keepdim)


@op("F.pairwise_distance", dtypes=INEXACT, numpy=_numpy_distance)
def pairwise_distance(d: Draw) -> Arguments:
    shape = (*d.shape((1, 0, 2)), d.size(1))
    keywords = {"p": d.maybe(*_ORDERS, 0, -1.0), "eps": d.maybe(0.5, 0.0), "keepdim": d.maybe(True, False)}
    return call(d.tensor(shape), d.tensor(d.broadcast(shape)), **keywords)


@op("F.cosine_similarity", dtypes=FLOATS)
def cosine_similarity(d: Draw) -> Arguments:
    shape = d.shape((2, 1, 3, 4))
    dim = d.axis(1) if len(shape) == 1 else d.maybe(d.axis(len(shape)))
    return call(d.tensor(shape), d.tensor(d.broadcast(shape)), dim=dim, eps=d.maybe(2.0, 1e-3))


def _numpy_pdist(x: Any, p: float = 2) -> Any:
    first, second = np.triu_indices(len(x), 1)
    return np.linalg.norm(x[first] - x[second], p, -1)


@op("F.pdist", dtypes=FLOATS, numpy=_numpy_pdist)
def pdist(d: Draw) -> Arguments:
    rows = d.size(1, 260)
    return call(d.tensor((rows, d.size(1, room(rows, rows, budget=1_000_000)))), p=d.maybe(*_ORDERS, 0))
