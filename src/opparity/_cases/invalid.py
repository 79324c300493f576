"""Small changes that usually make a valid call invalid. The reference has the last word on each."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Case, Domain, Drawn, Tensor


def spoil(case: Case, rng: random.Random, in_place: bool, two_devices: bool) -> Case:
    """One such change. The kind is drawn first, so that a tensor's many axes do not crowd out the scalars."""
    kinds = [
        options for spoiler in (_shapes, _shapes, _contents, _scalars, _scalars) if (options := list(spoiler(case)))
    ]
    kinds += [options for options in (_leaf(case, in_place), _left_behind(case) * two_devices) if options]
    if not kinds:
        return replace(case, invalid="nothing")
    how, spoiled = rng.choice(rng.choice(kinds))
    return replace(spoiled, invalid=how)


def _free_tensors(case: Case) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in case.arguments.items():
        if isinstance(tensor.values, Drawn) and tensor.storage is None and tensor.domain.structure != "unique":
            yield name, tensor.laid_out("contiguous")


def _shapes(case: Case) -> Iterator[tuple[str, Case]]:
    for name, tensor in _free_tensors(case):
        shape = tensor.shape
        if tensor.domain.structure:
            tensor = replace(tensor, domain=Domain(mild=True))
        options = [(f"{name} has one axis more", (2, *shape))]
        options += [(f"{name} has one axis less", shape[1:])] * bool(shape)
        for axis, size in enumerate(shape):
            options.append((f"an axis of {name} is one longer", (*shape[:axis], size + 1, *shape[axis + 1 :])))
        options += [(f"{name} is empty", (*shape[:-1], 0))] * bool(shape)
        for how, changed in options:
            yield how, case.with_tensor(name, replace(tensor, shape=changed))


def _contents(case: Case) -> Iterator[tuple[str, Case]]:
    for name, tensor in _free_tensors(case):
        domain = tensor.domain
        if domain.strict and domain.high < math.inf and not domain.structure:
            for stray in (domain.high + 1, domain.low - 1):
                if tensor.dtype.is_signed and stray not in domain.also:
                    outside = replace(tensor, domain=replace(domain, also=(stray,)), values=Drawn("positive"))
                    yield f"{name} holds a value out of range", case.with_tensor(name, outside)
        if len(case.tensors) > 1 and not domain.structure:
            other = torch.int64 if tensor.inexact else torch.float32
            yield f"{name} has the wrong kind of dtype", case.with_tensor(name, replace(tensor, dtype=other))


def _leaf(case: Case, has_in_place_form: bool) -> list[tuple[str, Case]]:
    first = case.arguments.get("x")
    writes = case.kwargs.get("inplace") is True or case.op.endswith("_")
    if first is None or not first.inexact or not (writes or has_in_place_form):
        return []
    leaf = case.with_tensor("x", replace(first, requires_grad=True))
    return [
        ("x is a leaf that requires grad and is changed in place", leaf if writes else replace(leaf, form="inplace"))
    ]


def _left_behind(case: Case) -> list[tuple[str, Case]]:
    operands = [
        (name, tensor) for name, tensor in _free_tensors(case) if tensor.inexact and tensor.ndim and tensor.numel
    ]
    return [
        (f"{name} is on another device", case.with_tensor(name, replace(t, on_host=True))) for name, t in operands[1:]
    ]


def _scalars(case: Case) -> Iterator[tuple[str, Case]]:
    rank = max((tensor.ndim for tensor in case.tensors.values()), default=0)
    for position, value in enumerate(case.args):
        for wrong in _wrong_values(value, rank):
            args = (*case.args[:position], wrong, *case.args[position + 1 :])
            yield f"argument {position + 1} is invalid", replace(case, args=args)
    for name, value in case.kwargs.items():
        for wrong in _wrong_values(value, rank):
            yield f"{name} is invalid", replace(case, kwargs=case.kwargs | {name: wrong})


def _wrong_values(value: Any, rank: int) -> list[Any]:
    if type(value) is int:
        return [max(rank, 1), -max(rank, 1) - 1, value + 11]
    if type(value) is float:
        return [-abs(value) - 0.5, abs(value) + 1.5]
    if type(value) is str:
        return ["unheard_of"]
    if type(value) in (tuple, list) and value and all(type(item) is int for item in value):
        return [type(value)(items) for items in ([*value, value[0]], [*value[:-1], value[-1] + rank + 1])]
    return []
