"""Products in float8, int8 and int4, and the steps into and out of those formats."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, between, call
from opparity._catalog.op import FLOAT8, declare, op

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNED = 16
"""Kernels take sides in multiples of this. The CPU's for int8 weights reads past a shorter row."""
_SCALE = between(0.01, 2, strict=True, mild=True, grad=False, contiguous=True)
_DENSE = Domain(mild=True, finite=True, grad=False, contiguous=True)
_FINITE = between(-1e4, 1e4, strict=True)
"""C++ leaves undefined the cast of a quotient that the integer cannot hold."""
_STEPPED = {"finite_differences": "its gradient is a straight-through estimate", "second": "the same"}


def _aligned(d: Draw) -> int:
    return _ALIGNED * d.size(1, 33)


@op("_scaled_mm", dtypes=FLOAT8)
def _scaled_mm(d: Draw) -> Arguments:
    rows, depth, columns = d.size(1, 300), _aligned(d), _aligned(d)
    by_row = d.chance(0.4)
    out = torch.bfloat16 if by_row else d.pick(torch.bfloat16, torch.float32, torch.float16)
    scales = (d.tensor(shape if by_row else (), _SCALE, torch.float32) for shape in ((rows, 1), (1, columns)))
    # CUDA wants the second factor by columns, and at most one of the two in e5m2.
    second = d.tensor((depth, columns), _DENSE, torch.float8_e4m3fn)
    second = replace(second, layout="given", given=second.laid_out("transposed").geometry)
    bias = d.tensor((columns,), _DENSE, out) if out != torch.float32 and d.chance(0.3) else OMIT
    return call(d.tensor((rows, depth), _DENSE), second, *scales, bias=bias, out_dtype=out)


@op("_int_mm", dtypes=(torch.int8,), numpy=lambda x, y: x.astype(np.int32) @ y.astype(np.int32))
def _int_mm(d: Draw) -> Arguments:
    rows, depth, columns = _ALIGNED + d.size(1, 300), _aligned(d), _aligned(d)
    return call(d.tensor((rows, depth), _DENSE), d.tensor((depth, columns), Domain(contiguous=True)))


@op("_weight_int8pack_mm", dtypes=_NARROW, numpy=lambda x, weight, scales: x @ weight.T.astype(x.dtype) * scales)
def _int8_weights(d: Draw) -> Arguments:
    rows, depth, columns = d.size(1, 300), _aligned(d), d.size(1, 300)
    weight = d.tensor((columns, depth), _DENSE, torch.int8)
    return call(d.tensor((rows, depth), _DENSE), weight, d.tensor((columns,), _SCALE))


def int4_mm(x: torch.Tensor, weight: torch.Tensor, group: int, scales_and_zeros: torch.Tensor) -> torch.Tensor:
    """Packs weights from 0 to 15 as the device wants them, and multiplies. The CPU has only the plain formula."""
    if x.is_cpu:
        scales, zeros = scales_and_zeros.repeat_interleave(group, 0).unbind(-1)
        return x @ ((weight.T - 8).to(x.dtype) * scales + zeros)
    pairs = (weight[:, ::2] << 4 | weight[:, 1::2]).to(torch.uint8)
    return torch._weight_int4pack_mm(x, torch._convert_weight_to_int4pack(pairs, 2), group, scales_and_zeros)


def int4_mm_for_cpu(x: torch.Tensor, weight: torch.Tensor, group: int, scales_and_zeros: torch.Tensor) -> torch.Tensor:
    packed = torch._convert_weight_to_int4pack_for_cpu(weight, 2)
    return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)


def _int4_weights(d: Draw) -> Arguments:
    group, groups, columns = d.pick(32, 64, 128, 256), d.size(1, 5), _aligned(d)
    nibbles = Tensor((columns, group * groups), torch.int32, domain=between(0, 15, strict=True, contiguous=True))
    return call(
        d.tensor((d.size(1, 129), group * groups), _DENSE), nibbles, group, d.tensor((groups, columns, 2), _DENSE)
    )


def _numpy_int4(x: Any, weight: Any, group: int, scales_and_zeros: Any) -> Any:
    each = np.repeat(scales_and_zeros, group, 0)
    return x @ ((weight.T - 8) * each[..., 0] + each[..., 1])


declare("_weight_int4pack_mm", _int4_weights, fn=int4_mm, dtypes=_NARROW, numpy=_numpy_int4)
declare("_weight_int4pack_mm_for_cpu", _int4_weights, fn=int4_mm_for_cpu, dtypes=_NARROW, numpy=_numpy_int4)


def to_float8(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


@op("Tensor.to.float8", fn=to_float8, dtypes=_NARROW)
def _to_float8(d: Draw) -> Arguments:
    """Past its largest number, a cast may saturate or not."""
    target = d.pick(*FLOAT8)
    largest = torch.finfo(target).max
    return call(d.tensor(d.shape(), between(-largest, largest, strict=True, grad=False)), target)


def _step(d: Draw) -> tuple[float, int]:
    return d.pick(0.1, 0.5, 1 / 127, 3.0), d.pick(0, 3, 100)


def _channels(d: Draw, zero_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, int]:
    shape = d.shape((2, 1, 3, 4), least=1)
    axis = d.integer(0, len(shape) - 1)
    zeros = d.tensor((shape[axis],), between(0, 100, strict=True, contiguous=True), zero_dtype)
    return d.tensor(shape, _FINITE), d.tensor((shape[axis],), _SCALE, torch.float32), zeros, axis


def _integers(quantise: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
    return quantise(x.detach(), *args).int_repr()


@op("quantize_per_tensor", dtypes=(torch.float32,), defined_part=_integers)
def _quantize_per_tensor(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _FINITE), *_step(d), d.pick(torch.qint8, torch.quint8))


@op("quantize_per_channel", dtypes=(torch.float32,), defined_part=_integers)
def _quantize_per_channel(d: Draw) -> Arguments:
    return call(*_channels(d, torch.int64), d.pick(torch.qint8, torch.quint8))


def _from_integers(dequantise: Any, x: torch.Tensor, scale: float, zero: int) -> torch.Tensor:
    return dequantise(torch._make_per_tensor_quantized_tensor(x, scale, zero))


@op("dequantize", dtypes=(torch.int8, torch.uint8), defined_part=_from_integers)
def _dequantize(d: Draw) -> Arguments:
    return call(d.tensor(d.shape()), *_step(d))


@op("fake_quantize_per_tensor_affine", dtypes=_NARROW, limits=_STEPPED)
def _fake_per_tensor(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(), _FINITE), *_step(d), *d.pick((-128, 127), (0, 255)))


@op("fake_quantize_per_channel_affine", dtypes=_NARROW, limits=_STEPPED)
def _fake_per_channel(d: Draw) -> Arguments:
    return call(*_channels(d, torch.int32), *d.pick((-128, 127), (0, 255)))
