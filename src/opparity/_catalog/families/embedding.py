"""Lookups of rows by index."""

from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import FLOATS, op
from opparity._catalog.windows import room


def _lookup(d: Draw, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Indices among which the padding really occurs, a table, and the keywords that all lookups take."""
    rows = d.size(1)
    padding = d.maybe(0, rows - 1, -1, rows // 2)
    also = () if padding is OMIT else (padding % rows,)
    indices = d.indices(shape, rows, also=also, dtype=d.pick(torch.int64, torch.int32))
    max_norm = d.maybe(1.0, 0.25, 3) if d.chance(0.5) else OMIT
    # With max_norm, the rows that are looked up are rescaled in place.
    table = d.tensor((rows, d.size(1, room(*shape))), Domain(written=bool(max_norm)))
    norm_type = max_norm and d.maybe(1.0, 3.5, 2)
    return indices, table, {"padding_idx": padding, "max_norm": max_norm, "norm_type": norm_type}


@op("F.embedding", dtypes=FLOATS, numpy=lambda indices, table, padding_idx=0, scale_grad_by_freq=0: table[indices])
def embedding(d: Draw) -> Arguments:
    indices, table, keywords = _lookup(d, d.shape((1, 2, 3, 0)))
    return call(indices, table, **keywords, scale_grad_by_freq=d.maybe(True, False))


def _offsets(d: Draw, count: int, dtype: torch.dtype) -> dict[str, Any]:
    """Where each bag starts. Some bags are empty."""
    cuts = sorted(d.integer(0, count) for _ in range(4))
    starts = [0, *cuts[: d.integer(0, 4)]]
    closed = d.maybe(True, False)
    return {"offsets": d.constant([*starts, count] if closed else starts, dtype), "include_last_offset": closed}


@op("F.embedding_bag", dtypes=FLOATS)
def embedding_bag(d: Draw) -> Arguments:
    flat = d.chance(0.6)
    indices, table, keywords = _lookup(d, (d.size(),) if flat else (d.size(), d.size(1)))
    mode = d.pick("sum", "max", "sum") if d.chance(0.6) else d.maybe("mean")
    return call(
        indices,
        table,
        **(_offsets(d, indices.numel, indices.dtype) if flat else {}),
        **keywords,
        scale_grad_by_freq=OMIT if mode == "max" else d.maybe(True, False),
        mode=mode,
        per_sample_weights=d.tensor(indices.shape) if mode == "sum" and d.chance(0.5) else OMIT,
    )


def _numpy_one_hot(labels: Any, num_classes: int = -1) -> Any:
    return (labels[..., None] == np.arange(labels.max() + 1 if num_classes < 0 else num_classes)).astype(np.int64)


@op("F.one_hot", dtypes=(torch.int64,), numpy=_numpy_one_hot)
def one_hot(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3, 0))
    classes = d.size(1, room(*shape))
    inferred = 0 not in shape and not d.chance(0.6)
    return call(d.indices(shape, classes), num_classes=d.maybe(-1) if inferred else classes)
