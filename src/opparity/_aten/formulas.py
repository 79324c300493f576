"""The formulas in PyTorch's manual. A subject that follows one rounds as it does, though eager may use a better one."""

import functools
import math
from typing import Any

import torch
from torch import Tensor


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * ((x * input_scale).exp() - 1))


def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    """From the result, as PyTorch's in-place form has it."""
    result = x if is_result else elu(x, alpha, scale, input_scale)
    return grad * torch.where(x > 0, scale, input_scale * (result + alpha * scale))


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (1 + (x * beta).exp()).log() / beta)


def hardswish(x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0, torch.where(x >= 3, x, x * (x + 3) / 6))


def polygamma(n: int, x: Tensor) -> Tensor:
    """PyTorch's series for `n=1` is good to nine digits. Hurwitz's zeta function gives the same to all of them."""
    own = torch.polygamma(n, x)
    if n != 1:
        return own
    tail = torch.special.zeta(2, torch.where(x > 0, x, 1 - x))
    value = torch.where(x > 0, tail, (math.pi / (math.pi * (x - x.round())).sin()).square() - tail)
    return value.where(value.isfinite() & own.isfinite(), own)


def mish(x: Tensor) -> Tensor:
    return x * softplus(x, 1, math.inf).tanh()


def logistic_slope(x: Tensor) -> Tensor:
    """The sigmoid, as the derivative of `x - log(sigmoid(x))` gives it."""
    return 1 - (-x).sigmoid()


def glu_backward_jvp(grad_x: Tensor, _: Tensor, x: Tensor, dgrad: Tensor, dx: Tensor, dim: int) -> Tensor:
    """The product rule on the halves of the gradient: `grad * sigmoid(b)`, and that times `a - glu`."""
    (a, b), (da, db), first = x.chunk(2, dim), dx.chunk(2, dim), grad_x.chunk(2, dim)[0]
    gate = b.sigmoid()
    dlog_gate = db - db * gate
    dfirst, dglu = dgrad * gate + first * dlog_gate, da * gate + a * gate * dlog_gate
    return torch.cat([dfirst, dfirst * (a - a * gate) + first * (da - dglu)], dim)


def scaled_mm(
    x: Tensor,
    y: Tensor,
    scale_x: Tensor,
    scale_y: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    """For a scale of each factor, or of each of its rows or columns. Other calls raise, and run in their own dtype."""
    if scale_result is not None:
        raise TypeError("Devices differ in what they make of a scale of the result.")
    product = x @ y * scale_x.reshape(-1, 1) * scale_y.reshape(1, -1)
    return product if bias is None else product + bias


def int8_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ (weight.T * scales)


def int4_mm(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    scales, zeros = scales_and_zeros.repeat_interleave(group, 0).unbind(-1)
    return x @ (_unpacked(packed.numpy().tobytes(), x.size(1), group).to(x.dtype) * scales + zeros)


@functools.lru_cache(maxsize=8)
def _unpacked(data: bytes, depth: int, group: int) -> Tensor:
    """The packing depends on the CPU, so the kernel itself unpacks the weights, by a product with the identity."""
    packed = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, depth // 2)
    neutral = torch.tensor([1.0, 0.0], dtype=torch.float32).repeat(depth // group, len(packed), 1)
    rows = torch.eye(depth, dtype=torch.float32).split(256)
    return torch.cat([torch.ops.aten._weight_int4pack_mm_for_cpu(part, packed, group, neutral) for part in rows]).char()
