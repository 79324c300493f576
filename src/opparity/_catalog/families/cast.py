"""Changes of dtype."""

from typing import Any

import numpy as np
import torch

from opparity._cases.case import ANY, Domain, Tensor
from opparity._cases.draw import Arguments, Draw, between, call
from opparity._catalog.keywords import memory_format
from opparity._catalog.op import ALL, COMPLEX, FLOATS, INTEGERS, REAL, declare, op


def _convertible(source: torch.dtype, target: torch.dtype) -> Domain:
    """C++ leaves undefined the cast of a float that the integer cannot hold."""
    if not source.is_floating_point or target not in INTEGERS:
        return ANY
    # Eight significant bits, so that rounding to bfloat16 cannot carry a value past the bound.
    bound = (torch.iinfo(target).max + 1) * (1 - 2**-8)
    return between(-bound * target.is_signed, bound, strict=True)


def _source(d: Draw, target: torch.dtype) -> Tensor:
    return d.tensor(d.shape((1, 2, 3, 4, 0, 5)), _convertible(d.dtype, target))


def _target(d: Draw) -> torch.dtype:
    """A complex tensor is not cast to a real dtype, which drops its imaginary part with a warning."""
    return d.pick(*COMPLEX, torch.bool) if d.dtype.is_complex else d.pick(*FLOATS, *ALL)


def _shorthand(name: str, target: torch.dtype) -> None:
    def generate(d: Draw) -> Arguments:
        x = _source(d, target)
        return call(x, memory_format=memory_format(d, x.ndim))

    def numpy(x: Any, memory_format: Any = None) -> Any:
        if target not in (*INTEGERS, torch.bool):
            raise NotImplementedError
        return x.astype(str(target).removeprefix("torch."))

    declare(f"Tensor.{name}", generate, dtypes=ALL if target in (*COMPLEX, torch.bool) else REAL, numpy=numpy)


_shorthand("float", torch.float32)
_shorthand("half", torch.float16)
_shorthand("bfloat16", torch.bfloat16)
_shorthand("double", torch.float64)
_shorthand("long", torch.int64)
_shorthand("int", torch.int32)
_shorthand("short", torch.int16)
_shorthand("char", torch.int8)
_shorthand("byte", torch.uint8)
_shorthand("bool", torch.bool)
_shorthand("cfloat", torch.complex64)
_shorthand("cdouble", torch.complex128)


@op("Tensor.to")
def to(d: Draw) -> Arguments:
    target = _target(d)
    x = _source(d, target)
    like = _example(d, target) if d.chance(0.15) else target
    return call(x, like, non_blocking=d.maybe(False), copy=d.maybe(True, False), memory_format=memory_format(d, x.ndim))


@op("Tensor.type_as")
def type_as(d: Draw) -> Arguments:
    target = _target(d)
    return call(_source(d, target), _example(d, target))


def _example(d: Draw, dtype: torch.dtype) -> Tensor:
    """A tensor that is there for its dtype alone."""
    return d.tensor(d.pick((1,), (), (0,), (2, 3)), Domain(grad=False), dtype)


@op("view_as_real", dtypes=COMPLEX, numpy=lambda x: np.stack((x.real, x.imag), -1))
def view_as_real(d: Draw) -> Arguments:
    return call(d.tensor(d.shape()))


@op("view_as_complex", dtypes=(torch.float32, torch.float64), numpy=lambda x: x[..., 0] + 1j * x[..., 1])
def view_as_complex(d: Draw) -> Arguments:
    """Most layouts split the pairs, and PyTorch rejects those."""
    return call(d.tensor((*d.shape(), 2), Domain(contiguous=not d.chance(0.2))))
