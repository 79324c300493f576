"""The parts of a tensor that a kernel's fault may keep to: all of it, a row, an index of one axis, a tile."""

import math

import torch

Shape = tuple[int, ...]
Region = tuple[slice, ...]
_STRIP, _TILE, _RUN = 16, 32, 256
SMALLEST_PART = 16


def tilings(shape: Shape) -> list[Shape]:
    """The shapes of the parts, for each way of dividing the tensor. The whole comes first."""
    ways = [shape]
    for axis in range(len(shape)):
        ways += [(*shape[:axis], width, *shape[axis + 1 :]) for width in (1, _STRIP, _RUN)]
    if len(shape) > 1:
        ones = (1,) * (len(shape) - 2)
        ways += [(*ones, *last) for last in (shape[-2:], (1, shape[-1]), (_TILE, _TILE))]
    parts = (tuple(map(min, way, shape)) for way in ways)
    return list(dict.fromkeys(part for part in parts if part == shape or math.prod(part) >= SMALLEST_PART))


def sums(values: torch.Tensor, part: Shape) -> torch.Tensor:
    """The sum of each part of the last axes. Parts at the end of an axis may be shorter."""
    axes = list(enumerate(part, values.ndim - len(part)))
    if whole := [axis for axis, width in axes if 1 < width == values.size(axis)]:
        values = values.sum(whole, keepdim=True)
    for axis, width in axes:
        if width > 1 and axis not in whole:
            full, rest = divmod(values.size(axis), width)
            head, tail = values.split([full * width, rest], axis)
            pieces = [head.unflatten(axis, (full, width)).sum(axis + 1), tail.sum(axis, keepdim=True)]
            values = torch.cat(pieces, axis) if rest else pieces[0]
    return values


def region(shape: Shape, part: Shape, position: Shape) -> Region:
    """Where the part at this position among the parts lies."""
    return tuple(slice(n * w, min((n + 1) * w, size)) for size, w, n in zip(shape, part, position, strict=True))


def shown(where: Region, shape: Shape) -> str:
    """As a subscript, or nothing for the whole tensor."""
    items = [
        ":" if s.stop - s.start == size else str(s.start) if s.stop - s.start == 1 else f"{s.start}:{s.stop}"
        for s, size in zip(where, shape, strict=True)
    ]
    while items[-1:] == [":"]:
        items.pop()
    return f"[{', '.join(items)}]" if items else ""
