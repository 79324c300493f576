"""Convolutions, and the sliding blocks that they are made of."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import declare, op
from opparity._catalog.windows import MOST_OUTPUT, batch, capped, each, lengths, maybe_per_axis, per_axis, reaches, room

_MOST_PRODUCTS = 3_000_000


def _kernel(d: Draw, rank: int) -> tuple[int, ...]:
    return each(per_axis(d, rank, 1, 3, 2, (7, 5, 3)[rank - 1]), rank)


def _groups(d: Draw, growth: Sequence[int]) -> tuple[Any, int]:
    """The `groups` argument, and the input channels of each group."""
    if d.chance(0.2):
        return d.size(1, room(*growth)), 1
    return d.maybe(2, 3, 1), d.size(1, room(*growth, budget=_MOST_PRODUCTS))


def _growth(padding: Any, rank: int) -> list[int]:
    """How many positions an axis of length 1 has once it is padded."""
    return [1 + 2 * pad for pad in each(0 if isinstance(padding, str) else padding, rank, 0)]


def _outputs(d: Draw, image: Sequence[int], kernel: Sequence[int], groups: int, positions: int) -> int:
    """The output channels of each group, with the work and the result bounded."""
    return d.size(1, min(room(*image, *kernel, budget=_MOST_PRODUCTS), room(groups, positions)))


def _shortest(reach: Sequence[int], padding: Any) -> list[int]:
    """The lengths that hold one window."""
    if padding == "same":
        return [1] * len(reach)
    pads = each(0 if padding == "valid" else padding, len(reach), 0)
    return [max(extent - 2 * pad, 1) for extent, pad in zip(reach, pads, strict=True)]


def convolution(d: Draw, rank: int) -> Arguments:
    kernel, dilation = _kernel(d, rank), maybe_per_axis(d, rank, 2, 1, 3)
    padding = d.pick("same", "valid", "same") if d.chance(0.2) else maybe_per_axis(d, rank, 1, 0, 2)
    stride = d.maybe(1) if padding == "same" else maybe_per_axis(d, rank, 2, 1, 3)
    growth = _growth(padding, rank)
    groups, inputs = _groups(d, growth)
    count = groups or 1
    leading = batch(d, count, *growth)
    spatial = lengths(d, _shortest(reaches(kernel, dilation, rank), padding), (*leading, count * inputs))
    padded = [length + more - 1 for length, more in zip(spatial, growth, strict=True)]
    image = (*leading, count * inputs, *spatial)
    outputs = count * _outputs(d, image, kernel, count, math.prod((*leading, *padded)))
    return call(
        d.tensor(image),
        d.tensor((outputs, inputs, *kernel)),
        bias=d.maybe(True) and d.tensor((outputs,)),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def transposed_convolution(d: Draw, rank: int) -> Arguments:
    kernel, dilation = _kernel(d, rank), maybe_per_axis(d, rank, 2, 1, 3)
    stride, padding = maybe_per_axis(d, rank, 2, 1, 3), maybe_per_axis(d, rank, 1, 0, 2)
    strides, reach = each(stride, rank, 1), reaches(kernel, dilation, rank)
    slack = [max(pair) - 1 for pair in zip(strides, each(dilation, rank, 1), strict=True)]
    output_padding = capped(maybe_per_axis(d, rank, 1, 0, 2), slack)
    # Padding is cut from the output, and must leave some.
    axes = list(zip(each(padding, rank, 0), reach, strides, strict=True))
    shortest = [max(math.ceil((2 * pad + 1 - extent) / step), 0) + 1 for pad, extent, step in axes]
    growth = list(map(max, strides, reach))
    groups, inputs = _groups(d, growth)
    count = groups or 1
    leading = batch(d, count, *growth)
    spatial = lengths(d, shortest, (*leading, count * inputs, *growth), budget=2 * MOST_OUTPUT)
    image = (*leading, count * inputs, *spatial)
    grown = [(length - 1) * step + extent for length, (_, extent, step) in zip(spatial, axes, strict=True)]
    outputs = _outputs(d, image, kernel, count, math.prod((*leading, *grown)))
    return call(
        d.tensor(image),
        d.tensor((count * inputs, outputs, *kernel)),
        bias=d.maybe(True) and d.tensor((count * outputs,)),
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )


for _rank in (1, 2, 3):
    declare(f"F.conv{_rank}d", partial(convolution, rank=_rank), family="convolution")
    declare(f"F.conv_transpose{_rank}d", partial(transposed_convolution, rank=_rank), family="convolution")


@op("F.conv_tbc")
def conv_tbc(d: Draw) -> Arguments:
    width, pad = d.pick(1, 3, 2), d.maybe(1, 0, 2)
    image = (*lengths(d, [width]), d.size(1), d.size(1))
    outputs = _outputs(d, image, (width,), 1, image[0] * image[1])
    return call(d.tensor(image), d.tensor((width, image[2], outputs)), d.tensor((outputs,)), pad=pad)


def _blocks(d: Draw) -> tuple[tuple[int, ...], Any, dict[str, Any]]:
    """An image's shape, a kernel that fits it, and the keywords of `unfold` and `fold`."""
    kernel = per_axis(d, 2, 1, 2, 3)
    dilation, padding = maybe_per_axis(d, 2, 2, 1, 3), maybe_per_axis(d, 2, 1, 0, 2)
    growth = (*_growth(padding, 2), *each(kernel, 2))
    leading = batch(d, *growth)
    planes = (*leading, d.size(1, room(*leading, *growth)))
    spatial = lengths(d, _shortest(reaches(kernel, dilation, 2), padding), (*planes, *each(kernel, 2)))
    keywords = {"dilation": dilation, "padding": padding, "stride": maybe_per_axis(d, 2, 2, 1, 3)}
    return (*planes, *spatial), kernel, keywords


@op("F.unfold")
def unfold(d: Draw) -> Arguments:
    image, kernel, keywords = _blocks(d)
    return call(d.tensor(image), kernel, **keywords)


@op("F.fold")
def fold(d: Draw) -> Arguments:
    (*leading, channels, height, width), kernel, keywords = _blocks(d)
    pads, steps = each(keywords["padding"], 2, 0), each(keywords["stride"], 2, 1)
    axes = zip((height, width), reaches(kernel, keywords["dilation"], 2), pads, steps, strict=True)
    blocks = math.prod((length + 2 * pad - extent) // step + 1 for length, extent, pad, step in axes)
    columns = d.tensor((*leading, channels * math.prod(each(kernel, 2)), blocks))
    return call(columns, height if height == width else (height, width), kernel, **keywords)
