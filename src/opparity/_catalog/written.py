"""Entries for the ATen overloads whose calls cannot be derived, and the helpers with which `kernels` declares them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import Tensor, substitute
from opparity._cases.draw import OMIT, Arguments, Draw
from opparity._catalog import overloads
from opparity._catalog.op import FLOATS, Generate, Op

Function = Callable[..., Any]
Values = Callable[[Draw], Mapping[str, Any]]
"""Draws the arguments of several overloads, by the names that their schemas give them."""

WIDE = (torch.float32, torch.float64)
"""For the kernels that have no half precision on the CPU, or are not checked in it."""
REGISTRY: dict[str, Op] = {}


def kernel(
    names: str, generate: Generate, around: Function | None = None, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """Register overloads that share a generator. `around` is their `defined_part`, and may convert arguments too."""
    for name in map(_in_full, names.split()):
        if name in REGISTRY:
            raise ValueError(f"The overload {name!r} is declared twice.")
        if target := overloads.overload(name):
            REGISTRY[name] = Op(
                name, overloads.FAMILY, generate, target, dtypes, around, limits=overloads.LIMITS, source="written"
            )


def by_schema(
    names: str, values: Values, around: Function | None = None, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """`kernel` for overloads that take different ones of the same arguments, or write to different ones."""
    for name in names.split():
        kernel(name, _selecting(overloads.overload(_in_full(name)), values), around, dtypes)


def _in_full(name: str) -> str:
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


def _selecting(target: Any, values: Values) -> Generate:
    def generate(d: Draw) -> Arguments:
        given, args, kwargs, gap = values(d), [], {}, False
        for parameter, keyword_only in zip(private.parameters(target), private.keyword_only(target), strict=True):
            if (value := given.get(parameter.name, OMIT)) is OMIT:
                gap = True
                continue
            if parameter.type == "Tensor" and isinstance(value, float):
                value = d.constant(value, torch.float32)
            if parameter.written:
                value = substitute(value, Tensor, _overwritten)
            if keyword_only or gap:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return Arguments(tuple(args), kwargs)

    return generate


def _overwritten(tensor: Tensor) -> Tensor:
    return replace(tensor, domain=replace(tensor.domain, written=True, grad=False))


def converting(*conversions: Function | None) -> Function:
    """For operators on tensors that a case cannot hold. Converts the leading arguments, and makes the result dense."""

    def converted(op: Function, *args: Any, **kwargs: Any) -> Any:
        leading = [convert(x) if convert else x for convert, x in zip(conversions, args, strict=False)]
        return dense(op(*leading, *args[len(leading) :], **kwargs))

    return converted


def dense(result: Any) -> Any:
    """A quantised tensor gives both its integers and what they stand for. A nested one is padded with zeros."""
    if isinstance(result, tuple | list):
        return [dense(each) for each in result]
    if not isinstance(result, torch.Tensor):
        return result
    if result.is_quantized:
        return [result.int_repr(), result.dequantize()]
    if result.is_nested:
        return result.to_padded_tensor(0)
    return result if result.layout == torch.strided else result.to_dense()
