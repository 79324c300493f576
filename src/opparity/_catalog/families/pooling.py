"""Pooling over windows, and its inverse."""

import math
from functools import partial
from typing import Any

import torch

from opparity._cases.case import ANY
from opparity._cases.draw import OMIT, Arguments, Draw, at_least, call
from opparity._catalog.op import FLOATS, Options, declare
from opparity._catalog.windows import batch, capped, each, lengths, maybe_per_axis, per_axis, reaches, room


def _planes(d: Draw) -> tuple[int, ...]:
    return (*batch(d), d.size(1))


def _kernel(d: Draw, rank: int) -> Any:
    return per_axis(d, rank, 1, 2, 3, 2, 3, (7, 5, 4)[rank - 1])


def _padding(d: Draw, kernel: Any, rank: int) -> Any:
    return capped(maybe_per_axis(d, rank, 1, 2, 0), [size // 2 for size in each(kernel, rank)])


def _ceil_mode(d: Draw) -> Any:
    """More often on than other flags, since the window that overhangs is where pooling goes wrong."""
    return d.chance(0.45) or d.maybe(False)


def _unpadded(reach: Any, padding: Any, rank: int) -> list[int]:
    """The lengths that hold one window."""
    return [max(size - 2 * pad, 1) for size, pad in zip(reach, each(padding, rank, 0), strict=True)]


def avg_pool(d: Draw, rank: int) -> Arguments:
    kernel, planes = _kernel(d, rank), _planes(d)
    padding = _padding(d, kernel, rank)
    # In three dimensions PyTorch wants the window to fit without the padding.
    shortest = _unpadded(each(kernel, rank), padding if rank < 3 else 0, rank)
    return call(
        d.tensor((*planes, *lengths(d, shortest, planes))),
        kernel,
        stride=maybe_per_axis(d, rank, 2, 1, 3),
        padding=padding,
        ceil_mode=_ceil_mode(d),
        count_include_pad=d.maybe(False, True),
        divisor_override=d.maybe(3, 1, -2) if rank > 1 and d.chance(0.5) else OMIT,
    )


def max_pool(d: Draw, rank: int) -> Arguments:
    kernel, planes = _kernel(d, rank), _planes(d)
    padding, dilation = _padding(d, kernel, rank), maybe_per_axis(d, rank, 2, 1, 3)
    # A window that steps over the whole input gets an index outside it, where the backward pass then writes.
    shortest = list(map(max, _unpadded(reaches(kernel, dilation, rank), padding, rank), each(dilation, rank, 1)))
    return call(
        d.tensor((*planes, *lengths(d, shortest, planes))),
        kernel,
        stride=maybe_per_axis(d, rank, 2, 1, 3),
        padding=padding,
        dilation=dilation,
        ceil_mode=_ceil_mode(d),
        return_indices=d.maybe(True, False),
    )


def lp_pool(d: Draw, rank: int) -> Arguments:
    kernel, planes, power = _kernel(d, rank), _planes(d), d.pick(2, 1, 2.0, 3, 1.5, 4)
    shape = (*planes, *lengths(d, each(kernel, rank), planes))
    return call(
        d.tensor(shape, ANY if power in (1, 2, 4) else at_least(0)),
        power,
        kernel if rank > 1 else each(kernel, 1)[0],
        stride=maybe_per_axis(d, rank, 2, 1, 3),
        ceil_mode=_ceil_mode(d),
    )


def adaptive_avg_pool(d: Draw, rank: int) -> Arguments:
    planes = _planes(d)
    spatial = lengths(d, [1] * rank, planes)
    if d.chance(0.3):
        size: Any = min(d.pick(1, 2, 3, 7), round(room(*planes) ** (1 / rank)))
    else:
        size = lengths(d, [1] * rank, planes)
        if rank > 1 and d.chance(0.2):
            size = (None, *size[1:]) if spatial[0] <= room(*planes, *size[1:]) else size
    return call(d.tensor((*planes, *spatial)), size)


def adaptive_max_pool(d: Draw, rank: int) -> Arguments:
    return call(*adaptive_avg_pool(d, rank).args, return_indices=d.maybe(True, False))


def fractional_max_pool(d: Draw, rank: int) -> Arguments:
    """With the samples given, so that the windows are the same on both sides."""
    kernel, planes = per_axis(d, rank, 1, 2, 3), _planes(d)
    sizes = each(kernel, rank)
    if d.chance(0.35):
        spatial = lengths(d, [2 * size for size in sizes], planes)
        output = {"output_ratio": each(per_axis(d, rank, 0.5, 0.55), rank)}
    else:
        spatial = lengths(d, [size + 1 for size in sizes], planes)
        output = {"output_size": tuple(d.integer(1, n - size) for n, size in zip(spatial, sizes, strict=True))}
    # The manual does not say which of a plane's samples goes to which axis, so they are equal.
    shape = (1, *planes, 1)[-3:]
    steps = torch.arange(math.prod(shape), device="cpu").view(shape) * 7 + d.integer(0, 15)
    samples = d.constant(((steps % 16 + 0.5) / 16).repeat(1, 1, rank), d.dtype)
    image = d.tensor((*planes, *spatial))
    return call(image, kernel, **output, return_indices=d.maybe(True, False), _random_samples=samples)


def max_unpool(d: Draw, rank: int) -> Arguments:
    """The indices of a plane are distinct, since it is not defined which of two writes wins."""
    kernel, planes, stride = per_axis(d, rank, 1, 2, 3), _planes(d), maybe_per_axis(d, rank, 2, 1, 3)
    sizes = each(kernel, rank)
    padding = capped(maybe_per_axis(d, rank, 1, 0), [(size - 1) // 2 for size in sizes])
    steps = each(stride, rank, kernel)
    spatial = lengths(d, [1] * rank, (*planes, *map(max, steps, sizes)))
    axes = zip(spatial, steps, each(padding, rank, 0), sizes, strict=True)
    output = tuple((length - 1) * step - 2 * pad + size for length, step, pad, size in axes)
    spelling = d.maybe("spatial", "whole")
    if spelling:
        output = tuple(length + d.integer(0, step - 1) for length, step in zip(output, steps, strict=True))
    indices = _distinct(d, math.prod(planes), math.prod(spatial), math.prod(output)).view(*planes, *spatial)
    return call(
        d.tensor(indices.shape),
        d.constant(indices),
        kernel,
        stride=stride,
        padding=padding,
        output_size=(*planes, *output) if spelling == "whole" and len(planes) == 2 else spelling and output,
    )


def _distinct(d: Draw, rows: int, count: int, limit: int) -> torch.Tensor:
    """Rows of `count` distinct integers below `limit`."""
    generator = torch.Generator().manual_seed(d.integer(0, 99))
    order = torch.randperm(limit, generator=generator, device="cpu")[:count]
    return (order + torch.arange(rows, device="cpu")[:, None]) % limit


_AT_ZERO = {"finite_differences": "the manual defines the gradient as 0 where a window sums to 0"}
# On integers, PyTorch truncates a window's mean before it takes the root, and is then the less accurate side.
_LP = Options(dtypes=FLOATS, limits=_AT_ZERO)
for _generate in (avg_pool, max_pool, lp_pool, adaptive_avg_pool, adaptive_max_pool, fractional_max_pool, max_unpool):
    for _rank in (2, 3) if _generate is fractional_max_pool else (1, 2, 3):
        _name = f"F.{_generate.__name__}{_rank}d"
        _names = f"{_name} {_name}_with_indices" if "max_pool" in _name else _name
        _options = _LP if _generate is lp_pool else Options()
        declare(_names, partial(_generate, rank=_rank), **_options | Options(family="pooling"))
