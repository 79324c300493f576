"""The errors of honest algorithms that neither the tape nor a decomposition shows."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from opparity._aten.precision import accumulator, rms, unit
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import leaves
from opparity._reference.tape import Node

Sizes = Mapping[int, torch.Tensor | float]
"""By the place of a result, an absolute amount for its elements."""
_BICUBIC = 2
_FFT_ROUNDINGS, _WINOGRAD_ROUNDINGS, _WIDE_WINOGRAD_ROUNDINGS = 8, 3, 64
"""In roundings of a map's RMS. Half precision is used with the small tiles, and float32 with 4 by 4 or more."""


def drift(node: Node, arguments: Arguments, dtype: torch.dtype) -> torch.Tensor:
    """The error of adding up a reduction's terms one after another."""
    rows = terms_of(arguments)
    if rows is None:
        return torch.zeros(next(ref.shape for ref in node.results if ref))
    rows = rows.to(dtype)
    with np.errstate(all="ignore"):
        error = torch.as_tensor(np.cumsum(rows.numpy(), -1)[..., -1]) - rows.double().sum(-1)
    return error.nan_to_num(0, 0, 0) / (rows.size(-1) if node.semantics.averages else 1)


def terms_of(arguments: Arguments) -> torch.Tensor | None:
    """A reduction's real terms, with those of one result along the last axis."""
    values = next(iter(arguments.values()))
    if values.ndim == 0 or values.numel() == 0 or not values.is_floating_point():
        return None
    axes = sorted(axis % values.ndim for axis in arguments.get("dim") or arguments.get("dims") or range(values.ndim))
    return values.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))


def cancelling(node: Node, arguments: Arguments) -> Sizes:
    """The terms that cancel in a gradient: the sampled values for a grid's, and the incoming gradient for any other."""
    incoming, *others = leaves(arguments, torch.Tensor)
    size = rms(incoming).sum().item() * math.sqrt(node.semantics.depth)
    if "grid" not in arguments:
        return {0: size}
    # Cubic weights have slopes of up to 4, and a grid's coordinates span the whole axis.
    of_grid = {1: size * rms(others[0]).sum().item() * 4 * max(others[0].shape[2:])}
    # Their terms cancel, which those of linear weights do not.
    return {0: size} | of_grid if arguments.get("interpolation_mode") == _BICUBIC else of_grid


def transformed(arguments: Arguments, results: Results, inner: float, dtype: torch.dtype) -> Sizes:
    """The error of a convolution by FFT or Winograd's method, which is in proportion to the whole map.

    `inner` is the unit that transformed tiles are rounded to, and `dtype` that of the result.
    """
    weight = arguments.get("weight")
    steps = [*arguments.get("stride", ()), *arguments.get("dilation", ())]
    if weight is None or any(step != 1 for step in steps):
        return {}
    wide = unit(accumulator(dtype))
    amount = _FFT_ROUNDINGS * wide
    depthwise = weight.size(1) == 1 and arguments.get("groups", 1) > 1
    if weight.ndim > 3 and set(weight.shape[2:]) <= {3, 5} and not depthwise:
        amount = max(_WINOGRAD_ROUNDINGS * inner, _WIDE_WINOGRAD_ROUNDINGS * wide)
    maps = {place: values for place, values in enumerate(results[:2]) if values is not None and values.ndim > 2}
    sizes = {place: rms(values, tuple(range(2, values.ndim))) for place, values in maps.items()}
    image = leaves(arguments, torch.Tensor)[0]
    if arguments.get("transposed") is False and "grad_output" not in arguments and image.numel() and weight.numel():
        sizes[0] = torch.maximum(sizes[0], _terms(image, weight, arguments["groups"], dtype))
    return {place: amount * size for place, size in sizes.items()}


def _terms(image: torch.Tensor, weight: torch.Tensor, groups: int, dtype: torch.dtype) -> torch.Tensor:
    """The size that each map would have if its terms did not cancel more than chance has it."""
    axes = tuple(range(2, image.ndim))
    taps = math.prod(map(min, image.shape[2:], weight.shape[2:]))
    # A subnormal operand is rounded as coarsely as the smallest normal ones are.
    factors = (rms(values, axes) for values in (image, weight))
    first, second = (size.where(size == 0, size.clamp(min=2 * torch.finfo(dtype).tiny)) for size in factors)
    powers = torch.conv1d(first.square().flatten(2), second.square().flatten(2), groups=groups)
    return (powers * taps).sqrt().view(len(image), len(weight), *[1] * len(axes))
