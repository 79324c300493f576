"""FLOPs and bytes of one call, from its arguments."""

import functools
import math
from typing import NamedTuple

from opparity._profile.arguments import IRREGULAR, Arguments, Tensor
from opparity._profile.costs import (
    attention,
    convolution,
    indexing,
    losses,
    matmul,
    movement,
    normalization,
    optimizers,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resampling,
)
from opparity._profile.costs.model import MODELS, Count, Formula

FAMILIES = {
    "Matrix products": matmul,
    "Convolution": convolution,
    "Attention": attention,
    "Recurrent layers": recurrent,
    "Pointwise": pointwise,
    "Reductions, scans and distances": reductions,
    "Normalisation and softmax": normalization,
    "Pooling": pooling,
    "Resampling": resampling,
    "Losses": losses,
    "Indexing and embeddings": indexing,
    "Views, copies and factories": movement,
    "Optimiser steps": optimizers,
}


class Cost(NamedTuple):
    flops: int | None = None
    bytes: int | None = None


def cost(op: str, arguments: Arguments | None) -> Cost:
    """`arguments` is None when the trace has no shapes."""
    # These two infer their dtype from a number's type, and to a cache True, 1 and 1.0 are the same key.
    return (_cost.__wrapped__ if op in ("aten::full", "aten::arange") else _cost)(op, arguments)


@functools.lru_cache(maxsize=1 << 14)
def _cost(op: str, arguments: Arguments | None) -> Cost:
    count = _formula(op)
    if count is movement.free:
        return Cost(0, 0)
    if count is None or arguments is None or _irregular(arguments):
        return Cost()
    try:
        return Cost(*(None if math.isnan(number) else round(number) for number in count(*arguments)))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        # The trace left out an argument that the formula needs, or has an overload with other arguments.
        return Cost()


def has_model(op: str) -> bool:
    return _formula(op) is not None


def _formula(op: str) -> Formula | None:
    namespace, _, name = op.partition("::")
    if namespace != "aten":
        return None
    if found := MODELS.get(name) or MODELS.get(name.removesuffix("_")):
        return found.formula
    each = _formula(op.replace("_foreach_", "")) if name.startswith("_foreach_") else None
    return None if each is None else functools.partial(_for_each, each)


def _for_each(count: Formula, first: Arguments, *others: object) -> Count:
    columns = [other if type(other) is tuple else (other,) * len(first) for other in others]
    counts = [count(*row) for row in zip(first, *columns, strict=True)]
    return sum(flops for flops, _ in counts), sum(moved for _, moved in counts)


def _irregular(value: object) -> bool:
    if isinstance(value, tuple) and not isinstance(value, Tensor):
        return any(map(_irregular, value))
    return value == IRREGULAR
