"""Operators that move data, or only describe it. Drawing a random number counts as 1 FLOP."""

import math
from collections.abc import Sequence
from typing import Any

from opparity._profile.arguments import Tensor, itemsize, tensors
from opparity._profile.costs.model import Count, declare, like, model, read


@model(
    "view _unsafe_view _reshape_alias as_strided t transpose permute expand slice select squeeze unsqueeze split"
    " split_with_sizes unsafe_split unsafe_split_with_sizes unbind unfold diagonal detach alias view_as_real"
    " view_as_complex _conj _neg_view lift_fresh empty empty_like empty_strided empty_permuted new_empty"
    " new_empty_strided resize resize_as set record_stream is_pinned is_same_size is_set_to _efficientzerotensor"
    " _has_same_storage_numel _fused_sdp_choice _use_cudnn_ctc_loss _assert_tensor_metadata"
)
def free(*_: Any) -> Count:
    """Views and allocations: 0, and no bytes."""
    return 0, 0


def _itemsize(dtype: Any, default: float) -> float:
    return default if dtype is None else itemsize(dtype)


@model(
    "clone flip roll rot90 native_channel_shuffle tril triu"
    " pixel_shuffle pixel_unshuffle channel_shuffle lift_fresh_copy _pin_memory"
)
def rearranged(x: Tensor, *_: Any) -> Count:
    """0."""
    return 0, read(x) + like(x)


@model("cat stack slice_scatter select_scatter diagonal_scatter")
def joined(parts: Any, *_: Any) -> Count:
    """0."""
    given = tensors((parts,) if isinstance(parts, Tensor) else tuple(parts))
    return 0, read(*given) + like(*given)


declare("copy", lambda target, source, *_: (0, read(source) + like(target)), "0.")
declare("_to_copy", lambda x, dtype, *_: (0, read(x) + x.numel * _itemsize(dtype, x.itemsize)), "0.")
declare("repeat", lambda x, times, *_: (0, read(x) + like(x) * math.prod(times)), "0.")
declare("_local_scalar_dense", lambda x: (0, x.itemsize), "0.")


@model("constant_pad_nd reflection_pad#d replication_pad#d")
def padded(x: Tensor, pad: Sequence[int], *_: Any) -> Count:
    """0."""
    lengths = (n + sum(pad[2 * axis : 2 * axis + 2]) for axis, n in enumerate(reversed(x.shape)))
    return 0, read(x) + math.prod(lengths) * x.itemsize


@model("reflection_pad#d_backward replication_pad#d_backward")
def padded_backward(grad: Tensor, x: Tensor, *_: Any) -> Count:
    """1 per element of the incoming gradient."""
    return grad.numel, read(grad) + like(x)


@model("slice_backward select_backward diagonal_backward")
def embedded(grad: Tensor, shape: Sequence[int], *_: Any) -> Count:
    """0."""
    return 0, read(grad) + math.prod(shape) * grad.itemsize


@model("unfold_backward")
def overlapped(grad: Tensor, shape: Sequence[int], *_: Any) -> Count:
    """1 per element of the incoming gradient."""
    return grad.numel, embedded(grad, shape)[1]


def _made(flops: int, shape: Sequence[int], dtype: Any, default: float = 4) -> Count:
    return flops * math.prod(shape), math.prod(shape) * _itemsize(dtype, default)


def _of_number(*values: Any) -> int:
    """The item size that PyTorch infers from Python numbers."""
    return max((1 if isinstance(v, bool) else 8 for v in values) if all(isinstance(v, int) for v in values) else (4,))


# Factories end with dtype, layout, device and pin_memory, and those named `_like` with a memory format too.
_FILLED, _DRAWN = "0. The result is written.", "1 per element."
declare("fill zero", lambda x, *_: (0, like(x)), _FILLED)
declare("zeros ones", lambda shape, *rest: _made(0, shape, rest[-4]), _FILLED)
declare("full", lambda shape, value, *rest: _made(0, shape, rest[-4], _of_number(value)), _FILLED)
declare("scalar_tensor", lambda *rest: _made(0, (), rest[-4]), _FILLED)
declare("eye", lambda *rest: _made(0, (rest[0], rest[-5]), rest[-4]), _FILLED)
declare("zeros_like ones_like full_like", lambda x, *rest: _made(0, x.shape, rest[-5], x.itemsize), _FILLED)
declare("new_zeros new_ones new_full", lambda x, shape, *rest: _made(0, shape, rest[-4], x.itemsize), _FILLED)
declare("linspace logspace", lambda *rest: _made(1, rest[2:3], rest[-4]), _DRAWN)
declare("rand randn", lambda shape, *rest: _made(1, shape, rest[-4]), _DRAWN)
declare("rand_like randn_like randint_like", lambda x, *rest: _made(1, x.shape, rest[-5], x.itemsize), _DRAWN)
declare("randint", lambda *rest: _made(1, next(v for v in rest if isinstance(v, tuple)), rest[-4], 8), _DRAWN)
declare("randperm", lambda n, *rest: _made(1, (n,), rest[-4], 8), _DRAWN)
_IN_PLACE = "uniform_ normal_ bernoulli_ exponential_ random_ cauchy_ geometric_ log_normal_"
declare(_IN_PLACE, lambda x, *rest: (x.numel, read(rest) + like(x)), _DRAWN)
declare("bernoulli", lambda x, *_: (x.numel, read(x) + like(x)), _DRAWN)


@model("arange")
def arange(*arguments: Any) -> Count:
    """1 per element."""
    out = arguments[-1] if isinstance(arguments[-1], Tensor) else None
    bounds, dtype = (arguments[:-1], out.dtype) if out else (arguments[:-4], arguments[-4])
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return _made(1, (math.ceil((end - start) / step),), dtype, _of_number(*bounds))
