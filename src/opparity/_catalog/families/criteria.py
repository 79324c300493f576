"""Loss modules. Class weights are tensors in a constructor, so only the functional forms cover them."""

from typing import Any

from opparity._cases.case import ANY, Domain
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.keywords import optional
from opparity._catalog.stateful import Both, module, module_op

_PROBABILITY = between(0, 1, strict=True)
_LABEL = between(0, 1, strict=True, grad=False)
_SIGN = Domain(structure="sign", grad=False)


def _made(d: Draw, **keywords: tuple[Any, ...]) -> Arguments:
    return call(**optional(d, keywords), reduction=d.maybe("mean", "sum", "none"))


def _elementwise(names: str, *domains: Domain, **keywords: tuple[Any, ...]) -> None:
    """Losses whose tensors all have one shape."""

    def generate(d: Draw) -> Both:
        shape = d.shape()
        return _made(d, **keywords), call(*(d.tensor(shape, domain) for domain in domains))

    module(names, generate)


_elementwise("nn.L1Loss nn.MSELoss", ANY, ANY)
_elementwise("nn.SmoothL1Loss", ANY, ANY, beta=(1.0, 0.25, 0.0))
_elementwise("nn.HuberLoss", ANY, ANY, delta=(1.0, 0.25, 3.0))
_elementwise("nn.BCELoss", _PROBABILITY, _LABEL)
_elementwise("nn.BCEWithLogitsLoss", ANY, _LABEL)
_elementwise("nn.KLDivLoss", ANY, _LABEL)
_elementwise("nn.SoftMarginLoss", ANY, _SIGN)
_elementwise("nn.HingeEmbeddingLoss", ANY, _SIGN, margin=(1.0, 0.25))
_elementwise("nn.MarginRankingLoss", ANY, ANY, _SIGN, margin=(0.0, 0.5))


def _classification(d: Draw, **keywords: tuple[Any, ...]) -> Both:
    batch, classes, space = d.size(), d.size(1), d.shape((0, 1, 2), least=1)
    made = _made(d, ignore_index=(-100, 0), **keywords)
    labels = d.indices((batch, *space), classes, also=(made.kwargs.get("ignore_index", -100),))
    return made, call(d.tensor((batch, classes, *space)), labels)


module("nn.NLLLoss", _classification)
module("nn.CrossEntropyLoss", lambda d: _classification(d, label_smoothing=(0.0, 0.1, 1.0)))


@module_op("nn.CosineEmbeddingLoss")
def _cosine_embedding(d: Draw) -> Both:
    shape = d.shape(2, least=1)
    return _made(d, margin=(0.0, 0.5)), call(d.tensor(shape), d.tensor(shape), d.tensor(shape[:1], _SIGN))


@module_op("nn.TripletMarginLoss")
def _triplet_margin(d: Draw) -> Both:
    shape = d.shape((2, 1), least=1)
    return _made(d, margin=(1.0, 0.25), p=(2.0, 1.0), swap=(False, True)), call(*(d.tensor(shape) for _ in range(3)))
