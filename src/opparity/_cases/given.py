"""Cases from tensors that the user supplies."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases import layouts
from opparity._cases.case import Backward, BackwardMode, Case, Domain, Opaque, Record, Tensor
from opparity._cases.tree import record_fields
from opparity._cases.values import with_values

_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, type(...), torch.dtype, torch.device)


def describe(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], state: Mapping[str, torch.Tensor], seed: int
) -> tuple[Case, list[Any]]:
    """The call as a case, and the objects in it that are not data."""
    objects: list[Any] = []
    storages: dict[tuple[int, torch.dtype], int] = {}

    def opaque(value: Any) -> Opaque:
        objects.append(value)
        return Opaque(len(objects) - 1)

    def convert(value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if is_dense(value):
            number = storages.setdefault((id(value.untyped_storage()), value.dtype), len(storages))
            return replace(from_tensor(value), storage=number)
        if type(value) in (tuple, list):
            return type(value)(convert(item) for item in value)
        if type(value) is dict:
            return {key: convert(item) for key, item in value.items()}
        fields = record_fields(value)
        return opaque(value) if fields is None else Record(opaque(type(value)), convert(fields))

    case = Case(name, convert(tuple(args)), convert(dict(kwargs)), convert(dict(state)), seed=seed)
    return _settle_storages(case), objects


def as_given(case: Case) -> Case:
    """The user's own call. It says what its pass is worth, unless that would take many more runs of a heavy model."""
    return replace(case, given=True, measure=not case.heavy)


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary tensor, whose elements can be stored as bytes."""
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return ordinary and not (value.is_quantized or value.is_nested)


def from_tensor(value: torch.Tensor) -> Tensor:
    """A description with the tensor's own elements, strides and offset."""
    spec = with_values(Tensor((), value.dtype, domain=Domain()), value)
    strides, offset = tuple(value.stride()), int(value.storage_offset())
    geometry = layouts.Geometry(strides, offset, layouts.span(spec.shape, strides, offset))
    spec = replace(spec, requires_grad=value.requires_grad)
    return spec if geometry == spec.geometry else replace(spec, layout="given", given=geometry)


def _settle_storages(case: Case) -> Case:
    """Keep a storage number only where it is shared, and give those who share it one extent."""
    users = Counter(tensor.storage for tensor in case.tensors.values())
    extents: Counter[int | None] = Counter()
    for tensor in case.tensors.values():
        extents[tensor.storage] = max(extents[tensor.storage], tensor.geometry.extent)

    def settle(_: str, tensor: Tensor) -> Tensor:
        if users[tensor.storage] == 1:
            return replace(tensor, storage=None)
        geometry = tensor.geometry._replace(extent=extents[tensor.storage])
        return tensor if geometry == tensor.geometry else replace(tensor, layout="given", given=geometry)

    return case.map(settle)


def layout_variants(case: Case) -> Iterator[Case]:
    """The same values in other layouts: every argument at once, then each of the first few alone."""
    free = [name for name, tensor in case.arguments.items() if tensor.storage is None]
    groups = [free, *([name] for name in free[:3] if len(free) > 1)]
    seen = {case.signature}
    for number, names in enumerate(groups):
        for layout in ("transposed", "stepped", "channels_last", "offset", "permuted")[: 2 if number else None]:
            variant = case
            for name in names:
                variant = variant.with_tensor(name, case.tensors[name].laid_out(layout))
            if variant.strided and variant.signature not in seen:
                seen.add(variant.signature)
                yield variant


def gradient_variants(case: Case, modes: Sequence[BackwardMode]) -> Iterator[Case]:
    """Several cotangent layouts, then subsets of the tensors that take a gradient, then the other modes."""
    asked = [name for name, tensor in case.arguments.items() if tensor.requires_grad]
    arguments = asked or [
        name for name, tensor in case.arguments.items() if tensor.inexact and tensor.dtype.itemsize > 1
    ]
    parameters = [name for name, t in case.tensors.items() if t.requires_grad and name not in case.arguments]

    def taking(names: Sequence[str], backward: Backward) -> Case:
        twins = {case.tensors[name].storage for name in names} - {None}
        variant = case.map(
            lambda name, t: replace(t, requires_grad=t.inexact and (name in names or t.storage in twins))
        )
        return replace(variant, backward=backward)

    everything = arguments + parameters
    if not everything:
        return
    for cotangent in ("contiguous", "transposed", "stepped", "splat"):
        yield taking(everything, Backward(cotangent))
    subsets = [[name] for name in random.Random(case.seed).sample(arguments, min(len(arguments), 3))]
    for names in (*subsets, parameters):
        if names and names != everything:
            yield taking(names, Backward())
    for mode in modes:
        if mode != "plain":
            yield taking(everything, Backward(mode=mode))
