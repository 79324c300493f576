"""Fused attention: its matrix products, without the softmax. P is the number of query-key pairs over all batches
and heads. `is_causal` leaves out the masked pairs, and a mask tensor does not. E and V are the widths of keys and
values.
"""

import math
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, declare, like, model, read

# By backend: where `is_causal` is among the forward arguments, and among the backward ones.
_CAUSAL = {
    "flash_attention_for_cpu": (4, 7),
    "flash_attention": (4, 11),
    "efficient_attention": (6, 11),
    "cudnn_attention": (6, 14),
    "fused_attention_overrideable": (5, 13),
}


def _pairs(query: Tensor, key: Tensor, causal: bool) -> int:
    queries, keys = query.shape[-2], key.shape[-2]
    if not causal:
        return math.prod(query.shape[:-1]) * keys
    side = min(queries, keys)
    return math.prod(query.shape[:-2]) * (side * (side + 1) // 2 + (queries - side) * keys)


def _backend(name: str, causal: int, causal_backward: int) -> None:
    def forward(*arguments: Any) -> Count:
        query, key, value = arguments[:3]
        result = math.prod(query.shape[:-1]) * value.shape[-1] * query.itemsize
        widths = query.shape[-1] + value.shape[-1]
        return 2 * _pairs(query, key, arguments[causal]) * widths, read(arguments) + result

    def backward(*arguments: Any) -> Count:
        query, key, value = arguments[1:4]
        widths = 3 * query.shape[-1] + 2 * value.shape[-1]
        return 2 * _pairs(query, key, arguments[causal_backward]) * widths, read(arguments) + like(query, key, value)

    declare(f"_scaled_dot_product_{name}", forward, "2·P·(E + V).")
    declare(f"_scaled_dot_product_{name}_backward", backward, "2·P·(3·E + 2·V), since the scores are computed again.")


for _name, _places in _CAUSAL.items():
    _backend(_name, *_places)


@model("_native_multi_head_attention")
def multi_head(query: Tensor, key: Tensor, value: Tensor, width: int, *rest: Any) -> Count:
    """Four projections of 2 · tokens · width², and 4 · query-key pairs · width."""
    flops = 2 * width * (2 * query.numel + key.numel + value.numel) + 4 * query.numel * key.shape[-2]
    return flops, read(query, key, value, rest) + like(query)


@model("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, *rest: Any) -> Count:
    """As multi-head attention, plus 2 · tokens · elements of the two feed-forward weights."""
    feed_forward = 2 * math.prod(x.shape[:-1]) * (rest[12].numel + rest[14].numel)
    return multi_head(x, x, x, width)[0] + feed_forward, read(x, rest) + like(x)
