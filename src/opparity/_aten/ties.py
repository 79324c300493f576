"""Breaks the ties of one call in other ways. PyTorch names no winner for these operators."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opparity._aten.undefined import Call, Choice, Results

_AT_RANDOM, _MOST = 4, 20


def in_windows(call: Call, smallest: bool = False) -> Iterator[Choice]:
    """For pools and running extremes. Each variant favours the elements that have not won yet, until all have."""
    if len(call.results) != 2 or not call.first.numel():
        return
    values, sign = call.first, -1 if smallest else 1
    count = values.numel()
    comparable = values.nan_to_num(sign * math.inf) if values.is_floating_point() else values
    ranks = comparable.unique(return_inverse=True)[1].double()
    won = torch.zeros(values.shape, dtype=torch.bool)

    def winners(priority: Tensor) -> Results:
        keys = ranks * 2 * count + sign * priority.view(values.shape)
        best, positions = call.run({"self": keys})
        won.logical_or_(torch.isin(keys, best))
        return [call.results[0], positions]

    variants = [winners(torch.arange(count)), winners(torch.arange(count).flip(0))]
    if torch.equal(variants[0][1], variants[1][1]):
        return
    generator = torch.Generator().manual_seed(0)
    variants += [winners(torch.randperm(count, generator=generator)) for _ in range(_AT_RANDOM)]
    complete = False
    while not complete and len(variants) < _MOST:
        before = int(won.sum())
        variants.append(winners(torch.randperm(count, generator=generator) + count * ~won.flatten()))
        complete = int(won.sum()) == before
    yield Choice(variants, complete=complete)


def in_rows(call: Call) -> Iterator[Choice]:
    """For sorts and selections along an axis. Each variant moves every index on within its run of equal values."""
    values, axis = call.first, call.arguments.get("dim")
    if len(call.results) != 2 or axis is None or not values.ndim or not call.results[1].numel():
        return
    picked, positions = call.results
    if call.arguments.get("sorted") is False:
        turns = range(1, min(picked.size(axis), _MOST))
        yield Choice([[picked.roll(n, axis), positions.roll(n, axis)] for n in turns], complete=len(turns) < _MOST - 1)
    if call.arguments.get("stable"):
        return
    rows = (values.nan_to_num(math.inf) if values.is_floating_point() else values.long()).movedim(axis, -1).contiguous()
    kept = positions if positions.ndim == values.ndim else positions.unsqueeze(axis)
    chosen = kept.movedim(axis, -1).contiguous()
    ordered, order = rows.sort(stable=True)
    start, end = (torch.searchsorted(ordered, rows.gather(-1, chosen), right=right) for right in (False, True))
    place, longest = order.argsort().gather(-1, chosen) - start, int((end - start).max())
    if longest == 1:
        return
    draws = torch.randint(longest, (_AT_RANDOM, *rows.shape), generator=torch.Generator().manual_seed(0))
    shifts = [*range(1, min(longest, _MOST)), *(draw.gather(-1, start) for draw in draws)]
    moved = (order.gather(-1, start + (place + shift) % (end - start)) for shift in shifts)
    variants = [[picked, each.movedim(-1, axis).reshape(positions.shape)] for each in moved]
    yield Choice(variants, complete=longest <= _MOST or chosen.shape == rows.shape)
