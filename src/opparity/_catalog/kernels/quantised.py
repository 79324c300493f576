"""Kernels that make or take quantised tensors, and those that train a quantiser."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.windows import lengths
from opparity._catalog.written import Function, by_schema, converting, dense, kernel

_BYTES, _SINGLE = (torch.uint8, torch.int8), (torch.float32,)
_MILD = Domain(mild=True, grad=False)
_CHANNELS = Domain(mild=True, grad=False, contiguous=True)
_STEPS = (0.5, 0.125, 2.0**-6)
"""Powers of two, so that dividing by a step and multiplying by its reciprocal round to the same integer."""


def _step(d: Draw) -> tuple[float, int]:
    return d.pick(*_STEPS), d.pick(0, 3, 100)


def _steps(d: Draw, count: int, zero_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A scale and a zero point for each of `count` channels."""
    first = d.integer(0, 2)
    scales = [_STEPS[(first + n) % len(_STEPS)] for n in range(count)]
    return d.constant(scales, torch.float32), d.constant([7 * (first + n) % 100 for n in range(count)], zero_dtype)


def _integers(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(least=1)), *_step(d))


def _integers_by_channel(d: Draw) -> Arguments:
    x = d.tensor(d.shape((2, 1, 3), least=1, most=130))
    axis = d.integer(0, x.ndim - 1)
    return call(x, *_steps(d, x.shape[axis], torch.int64), axis)


def _per_tensor(op: Function, x: torch.Tensor, scale: float, zero: int, *args: Any) -> Any:
    return dense(op(torch._make_per_tensor_quantized_tensor(x, scale, zero), *args))


def _per_channel(op: Function, *parts: Any) -> Any:
    return op(torch._make_per_channel_quantized_tensor(*parts))


def _in_a_list(op: Function, x: torch.Tensor, scale: float, zero: int) -> Any:
    return op([torch._make_per_tensor_quantized_tensor(x, each, zero) for each in (scale, 2 * scale)])


def _pooling(d: Draw, rank: int) -> Arguments:
    window, stride = ([d.pick(2, 1, 3) for _ in range(rank)] for _ in range(2))
    planes = d.size(1, 5), d.size(1, 35)
    x = d.tensor((*planes, *lengths(d, window, planes, 20_000)))
    return call(x, *_step(d), window, stride, [d.integer(0, size // 2) for size in window])


def _kind(d: Draw) -> torch.dtype:
    return d.pick(torch.quint8, torch.qint8)


def _with_tensor_steps(d: Draw) -> Arguments:
    scale, zero = _step(d)
    return call(d.tensor(d.shape(), _MILD), d.constant(scale, torch.float32), d.constant(zero), _kind(d))


def _with_its_own_step(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(least=1), _MILD), _kind(d), d.pick(False, True))


def _several(d: Draw) -> Arguments:
    tensors = [d.tensor(d.shape(), _MILD) for _ in range(d.pick(2, 1, 3))]
    return call(tensors, *_steps(d, len(tensors), torch.int64), _kind(d))


def _normalised(d: Draw) -> Arguments:
    x = d.tensor((d.size(1, 5), d.size(1, 65), d.size(1, 9), d.size(1, 9)))
    weight, bias, mean = (d.tensor(x.shape[1:2], _CHANNELS, torch.float32) for _ in range(3))
    variance = d.tensor(x.shape[1:2], replace(_CHANNELS, low=0.5, high=8, strict=True), torch.float32)
    return call(x, *_step(d), weight, bias, mean, variance, 1e-5, *_step(d))


def _unfilled(d: Draw) -> Arguments:
    scale, zero = _step(d)
    return call(d.shape(), dtype=_kind(d), scale=scale, zero_point=zero)


def _unfilled_by_channel(d: Draw) -> Arguments:
    x, scales, zeros, axis = _integers_by_channel(d).args
    return call(x.shape, scales=scales, zero_points=zeros, axis=axis, dtype=_kind(d))


def _description(empty: Function, *args: Any, **kwargs: Any) -> Any:
    """The elements are not filled, which leaves the shape, the dtype and the steps."""
    made = empty(*args, **kwargs)
    blank = torch.zeros_like(made.int_repr())
    if made.qscheme() == torch.per_tensor_affine:
        return blank, made.q_scale(), made.q_zero_point()
    return blank, made.q_per_channel_scales(), made.q_per_channel_zero_points(), made.q_per_channel_axis()


def _description_like(empty: Function, x: torch.Tensor, scale: float, zero: int) -> Any:
    return _description(empty, x.shape, torch._make_per_tensor_quantized_tensor(x, scale, zero))


kernel("q_scale q_zero_point", _integers, _per_tensor, _BYTES)
kernel("q_per_channel_axis q_per_channel_scales q_per_channel_zero_points", _integers_by_channel, _per_channel, _BYTES)
kernel("_make_per_channel_quantized_tensor", _integers_by_channel, converting(), _BYTES)
kernel("dequantize.tensors", _integers, _in_a_list, _BYTES)
for _rank in (1, 2, 3):
    kernel(f"quantized_max_pool{_rank}d", partial(_pooling, rank=_rank), _per_tensor, _BYTES)
kernel("quantized_batch_norm", _normalised, _per_tensor, _BYTES)
kernel("quantize_per_tensor_dynamic", _with_its_own_step, converting(), _SINGLE)
kernel("quantize_per_tensor.tensor_qparams", _with_tensor_steps, converting(), _SINGLE)
kernel("quantize_per_tensor.tensors", _several, converting(), _SINGLE)
kernel("_empty_affine_quantized", _unfilled, _description, _SINGLE)
kernel("_empty_per_channel_affine_quantized", _unfilled_by_channel, _description, _SINGLE)
kernel("empty_quantized", _integers, _description_like, _BYTES)


def _learnable(d: Draw, by_channel: bool, zero_dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    x = d.tensor(d.shape((2, 1, 3), least=1, most=130), _MILD)
    axis = d.integer(0, x.ndim - 1)
    scale, zero = _steps(d, x.shape[axis] if by_channel else 1, zero_dtype)
    return {
        "grad": d.tensor(x.shape, _MILD),
        "self": x,
        "scale": scale,
        "zero_point": zero,
        "fake_quant_enabled": d.constant([1]),
        "axis": axis,
        "quant_min": d.pick(0, -128),
        "quant_max": 127,
        "grad_factor": d.maybe(0.5, 1.0),
    }


def _observed(d: Draw) -> dict[str, Any]:
    def state(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return d.constant([value], dtype)

    low, high = d.pick((-1, 2), (math.inf, -math.inf))
    return {
        "self": d.tensor(d.shape((2, 1, 3), least=1), _MILD),
        "observer_on": state(1, torch.int64),
        "fake_quant_on": state(d.pick(1, 0), torch.int64),
        "running_min": state(low),
        "running_max": state(high),
        "scale": state(1),
        "zero_point": state(0, torch.int32),
        "averaging_const": d.pick(0.5, 0.01),
        "quant_min": d.pick(0, -128),
        "quant_max": 127,
        "ch_axis": 0,
        "symmetric_quant": d.maybe(True, False),
    }


by_schema("_fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional", _observed, dtypes=_SINGLE)
for _unit in ("tensor", "channel"):
    _name = f"_fake_quantize_learnable_per_{_unit}_affine"
    by_schema(f"{_name} {_name}_backward", partial(_learnable, by_channel=_unit == "channel"), dtypes=_SINGLE)
by_schema(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    partial(_learnable, by_channel=False, zero_dtype=torch.int32),
    dtypes=_SINGLE,
)
