"""Transforms as functions around a call of flat tensors. A repro holds their source, so they may use only torch.

`axes` has an entry for each tensor, which is None where the transform leaves that tensor alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opparity._cases.case import Transform

Function = Callable[..., Any]
Axes = Sequence[int | None]


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def direction(tensor: torch.Tensor) -> torch.Tensor:
    """A tangent in steps of a quarter, which every dtype holds exactly."""
    steps = torch.arange(tensor.numel(), device=tensor.device)
    return (((steps * steps + steps * 7) % 13 - 6.5) / 2).to(tensor.dtype).reshape(tensor.shape)


def with_duals(function: Function, axes: Axes) -> Function:
    """Returns the floating-point results, and their tangents."""

    def call(*tensors: torch.Tensor) -> Any:
        forward_ad = torch.autograd.forward_ad
        with forward_ad.dual_level():
            duals = [x if axes[n] is None else forward_ad.make_dual(x, direction(x)) for n, x in enumerate(tensors)]
            pairs = [forward_ad.unpack_dual(y) for y in tensors_of(function(*duals)) if y.is_floating_point()]
            return [y.clone() for y, _ in pairs], [torch.zeros_like(y) if t is None else t.clone() for y, t in pairs]

    return call


def with_jvp(function: Function, axes: Axes) -> Function:
    """Returns the floating-point results, and their tangents."""

    def call(*tensors: torch.Tensor) -> Any:
        def of_primals(*primals: torch.Tensor) -> list[torch.Tensor]:
            rest = iter(primals)
            result = function(*[x if axes[n] is None else next(rest) for n, x in enumerate(tensors)])
            return [y for y in tensors_of(result) if y.is_floating_point()]

        primals = tuple([x for n, x in enumerate(tensors) if axes[n] is not None])
        return torch.func.jvp(of_primals, primals, tuple([direction(x) for x in primals]))

    return call


def batch_of(tensors: Sequence[torch.Tensor], axes: Axes, scaled: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    """Three samples of each tensor along a new axis, and those axes."""
    batch, dims = list(tensors), list(axes)
    for n, x in enumerate(tensors):
        if (axis := axes[n]) is not None:
            dims[n] = dim = axis % (x.ndim + 1)
            batch[n] = torch.stack([x, x * 0.5, x * 0.75] if scaled[n] else [x, x, x], dim)
    return batch, dims


def with_vmap(function: Function, axes: Axes, scaled: Sequence[bool]) -> Function:
    def call(*tensors: torch.Tensor) -> Any:
        batch, dims = batch_of(tensors, axes, scaled)
        return torch.vmap(lambda *sample: tensors_of(function(*sample)), tuple(dims))(*batch)

    return call


def with_loop(function: Function, axes: Axes, scaled: Sequence[bool]) -> Function:
    """What `with_vmap` must give. Each sample gets its own copy of what is not batched, in case it writes to that."""

    def call(*tensors: torch.Tensor) -> Any:
        pairs = list(zip(*batch_of(tensors, axes, scaled), strict=True))
        rows = [
            tensors_of(function(*(x.clone() if dim is None else x.select(dim, n) for x, dim in pairs)))
            for n in range(3)
        ]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return call


def with_autocast(function: Function, dtype: torch.dtype) -> Function:
    def call(*tensors: torch.Tensor) -> Any:
        with torch.autocast(tensors[0].device.type, dtype):
            return function(*tensors)

    return call


def steps_of(transform: Transform, looped: bool = False) -> list[tuple[Function, tuple[Any, ...]]]:
    """The wrappers, the innermost first, each with its further arguments. The reference of `vmap` is `looped`."""
    if transform.kind == "autocast":
        return [(with_autocast, (transform.dtype,))]
    if transform.kind == "vmap":
        return [(with_loop if looped else with_vmap, (transform.axes, transform.scaled))]
    step = with_duals if transform.kind == "dual" else with_jvp, (transform.axes,)
    return [step, step] if transform.kind == "jvp twice" else [step]


def wrapped(function: Function, transform: Transform, looped: bool = False) -> Function:
    for wrapper, arguments in steps_of(transform, looped):
        function = wrapper(function, *arguments)
    return function


HELPERS: dict[Function, tuple[Function, ...]] = {
    with_duals: (tensors_of, direction),
    with_jvp: (tensors_of, direction),
    with_vmap: (tensors_of, batch_of),
    with_autocast: (),
}
"""What each wrapper calls."""
