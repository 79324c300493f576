"""Attention. Its dropout is left at zero, where the result is not random."""

import math
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import FLOATS, op
from opparity._catalog.windows import room

_ADDITIVE = Domain(also=(-math.inf,), mild=True)


def _mask(d: Draw, *shapes: tuple[int, ...], kind: Any) -> Any:
    """A mask of the given kind, `bool` or `float`, in one of the shapes."""
    if not kind:
        return OMIT
    return d.tensor(d.pick(*shapes), dtype=torch.bool) if kind is bool else d.tensor(d.pick(*shapes), _ADDITIVE)


def _numpy_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = 0.0,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = np.tri(*scores.shape[-2:]) > 0 if is_causal else np.asarray(attn_mask)
    scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    # A row that is wholly masked attends to nothing.
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True, initial=-np.inf), neginf=0))
    return weights / weights.sum(-1, keepdims=True).clip(1) @ value


@op("F.scaled_dot_product_attention", dtypes=FLOATS, numpy=_numpy_attention)
def scaled_dot_product_attention(d: Draw) -> Arguments:
    rank, repeats = d.pick(4, 3, 4, 4, 2, 5), d.maybe(2, 3, 1)
    repeats = repeats if rank > 2 else OMIT
    leading = (d.pick(1, 2), d.size(), d.size(1))[5 - rank :]
    asking = (*leading[:-1], leading[-1] * repeats) if repeats else leading
    queries = d.size(1, room(*asking))
    keys = d.size(1, room(*asking, queries))
    width = d.size(1, room(*asking, queries, keys, budget=3_000_000))
    carried = d.size(1, min(room(*asking, queries), 130)) if d.chance(0.2) else width
    masking = d.pick(bool, float, "causal") if d.chance(0.6) else OMIT
    scores = (*asking, queries, keys)
    per_sample = (scores[0], 1, 1, 1)[: rank - 1]
    shapes = scores[-2:], scores, (*per_sample, keys)
    return call(
        d.tensor((*asking, queries, width)),
        d.tensor((*leading, keys, width)),
        d.tensor((*leading, keys, carried)),
        attn_mask=_mask(d, *shapes, kind=masking != "causal" and masking),
        dropout_p=d.maybe(0.0),
        is_causal=masking == "causal" or d.maybe(False),
        scale=d.maybe(1.0, 0.3, 2, 0.0, -0.5),
        enable_gqa=repeats and True,
    )


def _projections(d: Draw, width: int) -> tuple[Any, int, dict[str, Any]]:
    """The packed weight, the width of keys and values, and the keywords that replace that weight."""
    if not d.maybe(True):
        return d.tensor((3 * width, width)), width, {}
    other = d.size(1, 70)
    weights = {f"{name}_proj_weight": d.tensor((width, width if name == "q" else other)) for name in "qkv"}
    return None, other, {"use_separate_proj_weight": True, **weights}


@op("F.multi_head_attention_forward", dtypes=FLOATS)
def multi_head_attention_forward(d: Draw) -> Arguments:
    heads = d.pick(1, 2, 3)
    width, leading = heads * d.size(1, 33), () if d.chance(0.2) else (d.size(1, 35),)
    packed, other, separate = _projections(d, width)
    queries = d.size(1, 130)
    query = d.tensor((queries, *leading, width))
    if other == width and d.chance(0.3):
        query, key = d.twice(query)
        value = key
    else:
        key = value = d.tensor((d.size(1, room(heads, *leading, queries, width)), *leading, other))
    keys, kind = key.shape[0], d.pick(bool, float)
    in_bias, out_bias = (d.tensor((3 * width,)), d.tensor((width,))) if d.chance(0.6) else (None, None)
    extra = d.tensor((1, 1, width)) if d.chance(0.2) else None
    required = (width, heads, packed, in_bias, extra, extra, d.chance(0.2), 0.0, d.tensor((width, width)), out_bias)
    return call(
        query,
        key,
        value,
        *required,
        training=d.maybe(False),
        key_padding_mask=_mask(d, (*leading, keys), kind=d.maybe(kind)),
        need_weights=d.maybe(False, True),
        attn_mask=_mask(d, (queries, keys), (heads * math.prod(leading), queries, keys), kind=d.maybe(kind)),
        average_attn_weights=d.maybe(False, True),
        **separate,
    )
