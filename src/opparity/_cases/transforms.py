"""A case under one of PyTorch's transforms: forward-mode derivatives, `vmap` or autocast."""

import random
from dataclasses import replace

import torch

from opparity._cases.case import Backward, Case, Tensor, Transform, TransformKind

KINDS: dict[str, tuple[TransformKind, ...]] = {
    "jvp": ("dual", "jvp", "jvp twice"),
    "vmap": ("vmap",),
    "autocast": ("autocast",),
}
"""By the name of their check."""


def check_of(transform: Transform) -> str:
    return next(check for check, kinds in KINDS.items() if transform.kind in kinds)


def transformed(case: Case, kind: TransformKind, variant: int, half: torch.dtype | None = None) -> Case | None:
    """None if it does not apply. Variant 0 takes in every argument, and the others some. `half` is for autocast."""
    specs = list(case.arguments.values())
    if case.invalid is not None or "out" in case.kwargs or case.huge or not specs:
        return None
    case = replace(case, form="function", out_layout="contiguous", backward=case.backward and Backward())
    dice = random.Random(variant)
    if kind == "autocast":
        half = half or (torch.bfloat16, torch.float16)[variant % 2]
        single = any(spec.dtype == torch.float32 for spec in case.tensors.values())
        return replace(case, transform=Transform(kind, dtype=half)) if single else None
    able = [n for n, spec in enumerate(specs) if (_may_be_batched if kind == "vmap" else _may_have_tangent)(spec)]
    if not able:
        return None
    chosen = dice.sample(able, dice.randint(1, len(able))) if variant else able
    axes = tuple((dice.choice((0, 1, -1)) if variant else 0) if n in chosen else None for n in range(len(specs)))
    if kind == "vmap":
        return replace(case, transform=Transform(kind, axes, tuple(map(_may_shrink, specs))))
    forward = replace(case.map(lambda _, spec: replace(spec, requires_grad=False)), backward=None)
    return replace(forward, transform=Transform(kind, tuple(None if axis is None else 0 for axis in axes)))


def untransformed(case: Case) -> Case:
    """The plain call, with a backward pass in place of tangents."""
    assert case.transform is not None
    plain = replace(case, transform=None)
    if not case.transform.has_tangents:
        return plain
    chosen = {name for name, axis in zip(case.arguments, case.transform.axes, strict=True) if axis is not None}
    return replace(plain.map(lambda name, spec: replace(spec, requires_grad=name in chosen)), backward=Backward())


def _may_have_tangent(spec: Tensor) -> bool:
    real = spec.dtype.is_floating_point and spec.dtype.itemsize > 1
    return real and spec.domain.grad and not spec.domain.written and spec.storage is None


def _may_be_batched(spec: Tensor) -> bool:
    return spec.dtype.itemsize > 1 or not spec.inexact


def _may_shrink(spec: Tensor) -> bool:
    """Whether a fraction of these values is as valid as they are."""
    domain = spec.domain
    bounded = domain.strict and not domain.low <= 0 <= domain.high
    return spec.inexact and not (bounded or domain.also or domain.structure)
