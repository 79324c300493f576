"""Finds the reference's weights in the subject's: renamed, transposed, fused or split."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opparity._core.text import abridged
from opparity._locate.pairs.layouts import Steps, applied
from opparity._locate.pairs.side import Side


class Sharing(NamedTuple):
    """How to make the subject's weight from the reference's."""

    theirs: int
    steps: Steps
    into: tuple[int, torch.Tensor] | None = None
    """If that gives only some rows or columns of it, their axis and their indices."""
    differs: bool = False
    """Most elements are equal, and some are not."""


class Weights:
    def __init__(self, subject: Side, reference: Side) -> None:
        self._subject, self._reference = subject, reference
        self._known: dict[tuple[int, int], Sharing | None] = {}
        self.shared: dict[tuple[int, int], Sharing] = {}
        """By the subject's and the reference's value."""

    def among(self, ours: Sequence[int], theirs: Sequence[int]) -> dict[int, list[Sharing]]:
        """For the sources that two parts read. Equal ones pair in order, and a fused one has several partners."""
        ours, theirs = (
            sorted((v for v in values if side.is_real(v)), key=lambda v: -side.graph.sources[v].ndim)
            for side, values in ((self._subject, ours), (self._reference, theirs))
        )
        found: dict[int, list[Sharing]] = {}
        whole: set[int] = set()
        rows: list[torch.Tensor] = []
        for wholly, own, other in itertools.product((True, False), ours, theirs):
            tensors = self._subject.graph.sources[own], self._reference.graph.sources[other]
            filled = own in found and (wholly or found[own][0].into is None)
            if wholly == (tensors[0].numel() == tensors[1].numel()) and other not in whole and not filled:
                if (own, other) not in self._known:
                    self._known[own, other] = _whole(*tensors, other) if wholly else _partly(*tensors, other, rows)
                if sharing := self._known[own, other]:
                    found.setdefault(own, []).append(sharing)
                    self.shared[own, other] = sharing
                    whole |= {other} if wholly or sharing.into else set()
                    rows = [] if wholly else [*rows, sharing.into[1] if sharing.into else _rows_of(sharing)]
        return found

    def notes(self) -> list[str]:
        """Names the weights that have no partner. The parts that use them have been judged with them."""
        sides = {"subject": self._subject, "reference": self._reference}
        sums = {name: _sums(side) for name, side in sides.items()}
        notes = []
        for position, (name, other) in enumerate(itertools.permutations(sides)):
            paired, graph = {pair[position] for pair in self.shared}, sides[name].graph
            elsewhere = set(sums[other].values())
            lone = [graph.weights[v] for v, key in sums[name].items() if v not in paired and key not in elsewhere]
            notes += [f"nothing in the {other} has the values of the {name}'s {abridged(lone, 6)}"] if lone else []
        return notes


def _sums(side: Side) -> dict[int, tuple[int, str]]:
    """The same for any arrangement of a weight's elements. A file's scalars are not weights."""
    weights = {value: side.graph.sources[value] for value in side.graph.weights if side.is_real(value)}
    return {v: (t.numel(), f"{t.abs().max():.5g} {t.abs().min():.5g}") for v, t in weights.items() if t.numel() > 1}


def _rows_of(sharing: Sharing) -> torch.Tensor:
    method, arguments = sharing.steps[0]
    return arguments[1] if method is torch.Tensor.index_select else torch.arange(arguments[1], sum(arguments[1:]))


def _narrowed(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    return ours.to(dtype), theirs.to(dtype)


def _whole(ours: torch.Tensor, theirs: torch.Tensor, value: int) -> Sharing | None:
    ours, theirs = _narrowed(ours, theirs)
    ways: list[Steps] = [[] if ours.shape == theirs.shape else [(torch.Tensor.reshape, (tuple(ours.shape),))]]
    orders = itertools.permutations(range(ours.ndim)) if ours.ndim == theirs.ndim < 5 else ()
    fitting = [order for order in orders if theirs.permute(order).shape == ours.shape and list(order) != sorted(order)]
    ways += [[(torch.Tensor.permute, (order,))] for order in fitting]
    for steps in ways:
        if torch.equal(applied(steps, theirs), ours):
            return Sharing(value, steps)
    for steps in ways:
        if 2 * int(((applied(steps, theirs) == ours) & (ours != 0) & (ours != 1)).sum()) > ours.numel():
            return Sharing(value, steps, differs=True)
    return None


def _partly(ours: torch.Tensor, theirs: torch.Tensor, value: int, seen: Sequence[torch.Tensor]) -> Sharing | None:
    """The smaller one's rows or columns are some of the larger one's. A bias follows the rows `seen` in its matrix."""
    ours, theirs = _narrowed(ours, theirs)
    if not (ours.ndim == theirs.ndim > 0) or min(ours.numel(), theirs.numel()) < 2:
        return None
    fused = ours.numel() > theirs.numel()
    small, large = (theirs, ours) if fused else (ours, theirs)
    for flips, axis in itertools.product((False, True)[: 2 if small.ndim == 2 else 1], range(min(small.ndim, 2))):
        part = small.t() if flips else small
        if part.movedim(axis, 0).shape[1:] != large.movedim(axis, 0).shape[1:]:
            continue
        fitting = [rows for rows in seen if len(rows) == part.shape[axis] and rows.max() < large.shape[axis]]
        for rows in itertools.chain(fitting, _found_rows(part.movedim(axis, 0), large.movedim(axis, 0))):
            if len(rows.unique()) == len(rows) and torch.equal(large.index_select(axis, rows), part):
                flip: Steps = [(torch.Tensor.t, ())] if flips else []
                if fused:
                    return Sharing(value, flip, (axis, rows))
                run = bool((rows.diff() == 1).all())
                pick = (
                    (torch.Tensor.narrow, (axis, int(rows[0]), len(rows)))
                    if run
                    else (torch.Tensor.index_select, (axis, rows))
                )
                return Sharing(value, [pick, *flip])
    return None


def _found_rows(small: torch.Tensor, large: torch.Tensor) -> list[torch.Tensor]:
    """For each row of the smaller, the row of the larger that starts alike, and then a run from the first of those."""
    starts = [t.reshape(len(t), -1)[:, :4].real.double() for t in (small, large)]
    keys = [sum(column * (number + 1) * 0.37**number for number, column in enumerate(t.t())) for t in starts]
    ordered, order = torch.as_tensor(keys[1]).sort(stable=True)
    rows = order[torch.searchsorted(ordered, torch.as_tensor(keys[0])).clamp(max=len(large) - 1)]
    first = int((rows - torch.arange(len(rows))).mode().values)
    return [rows, *([torch.arange(first, first + len(rows))] if 0 <= first <= len(large) - len(rows) else [])]
