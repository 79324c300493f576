"""FLOPs per element of the broadcast result."""

import math
from typing import Any

from opparity._profile.arguments import Tensor
from opparity._profile.costs.model import Count, broadcast, declare, like, model, read

_INEXACT = ("float", "bfloat", "complex")


def elementwise(flops: int, operands: tuple[Any, ...], result: float | None = None) -> Count:
    """`result` is the bytes of an output element, where that is not the promoted operands'."""
    given = [operand for operand in operands if isinstance(operand, Tensor)]
    # Traces write Python numbers as tensors of no dimensions, which neither promote nor come from memory.
    given = [tensor for tensor in given if tensor.shape] or given[:1]
    elements = math.prod(broadcast(*(tensor.shape for tensor in given)))
    if result is None:
        inexact = [tensor for tensor in given if (tensor.dtype or "").startswith(_INEXACT)]
        result = max(tensor.itemsize for tensor in inexact or given)
    return flops * elements, read(*given) + elements * result


def _each(flops: int, arity: int, names: str, result: float | None = None) -> None:
    """A tensor after the first `arity` arguments is an `out=`."""
    declare(names, lambda *arguments: elementwise(flops, arguments[:arity], result), f"{flops} per element.")


_each(1, 1, "abs neg sign sgn ceil floor round trunc frac reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p")
_each(1, 1, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc deg2rad rad2deg angle _conj_physical")
_each(1, 1, "erf erfc erfinv lgamma digamma i0 special_erfcx special_ndtri special_log_ndtr special_entr")
_each(1, 1, "special_i0e special_i1 special_i1e sigmoid logit bitwise_not nan_to_num relu threshold")
_each(1, 1, "special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1")
_each(1, 1, "special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0")
_each(1, 1, "special_modified_bessel_k1 special_spherical_bessel_j0")
_each(1, 1, "isnan isinf isposinf isneginf signbit logical_not", result=1)
_each(1, 2, "mul div ldexp floor_divide remainder fmod pow atan2 hypot copysign nextafter")
_each(1, 2, "maximum minimum fmax fmin clamp_min clamp_max heaviside gcd lcm igamma igammac masked_fill")
_each(1, 2, "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
_each(1, 2, "threshold_backward special_zeta polygamma")
_each(1, 2, "eq ne lt le gt ge logical_and logical_or logical_xor", result=1)
_each(1, 3, "where")
_each(2, 1, "hardtanh leaky_relu hardshrink silu")
_each(2, 2, "xlogy _prelu_kernel hardtanh_backward leaky_relu_backward hardshrink_backward softshrink_backward")
_each(2, 2, "native_dropout_backward")
_each(2, 3, "clamp")
_each(3, 1, "elu celu softshrink")
_each(3, 2, "sigmoid_backward tanh_backward logit_backward hardsigmoid_backward special_xlog1py")
_each(3, 3, "lerp addcmul addcdiv")
_each(4, 1, "hardsigmoid softplus mish")
_each(5, 1, "hardswish gelu log_sigmoid_forward")
_each(5, 2, "logaddexp logaddexp2 silu_backward softplus_backward hardswish_backward log_sigmoid_backward")
_each(10, 2, "gelu_backward mish_backward")


@model("add sub rsub")
def add(a: Tensor, b: Any, alpha: Any = 1, *_: Any) -> Count:
    """1 per element, or 2 with an `alpha`."""
    return elementwise(2 if isinstance(alpha, int | float) and alpha != 1 else 1, (a, b))


@model("elu_backward")
def elu_backward(grad: Tensor, *rest: Any) -> Count:
    """4 per element."""
    return elementwise(4, (grad, rest[4]))


@model("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Count:
    """3 per element."""
    return 3 * x.numel, read(grad, x, weight) + 2 * like(x)


@model("rrelu_with_noise")
def rrelu(x: Tensor, noise: Tensor, _lower: float, _upper: float, training: bool, *_: Any) -> Count:
    """2 per element."""
    return 2 * x.numel, read(x) + like(x, noise if training else None)


@model("rrelu_with_noise_backward")
def rrelu_backward(grad: Tensor, x: Tensor, *_: Any) -> Count:
    """2 per element."""
    return elementwise(2, (grad, x))


@model("native_dropout _fused_dropout")
def dropout(x: Tensor, *_: Any) -> Count:
    """3 per element."""
    return 3 * x.numel, read(x) + like(x) + x.numel


@model("glu")
def glu(x: Tensor, *_: Any) -> Count:
    """2 per output element."""
    return x.numel, read(x) + like(x) / 2


@model("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, *_: Any) -> Count:
    """6 per element of the incoming gradient."""
    return 6 * grad.numel, read(grad, x) + like(x)
