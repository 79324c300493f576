"""Finds the reference's values that one of the subject's resembles."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opparity._checks.budget import relative_error
from opparity._locate.pairs.layouts import SAMPLE, Layout, applied, as_held, layouts, sampled
from opparity._locate.pairs.side import Shape, Side

_FEWEST_IN_A_SLICE = 8
_HUGE = 1e38


class Link(NamedTuple):
    """Where one of the subject's values is in the reference."""

    value: int
    layout: Layout


class _Table(NamedTuple):
    links: list[Link]
    samples: torch.Tensor


class Matcher:
    def __init__(self, subject: Side, reference: Side) -> None:
        self.subject, self.reference = subject, reference
        self._tables: dict[tuple[tuple[Shape, ...], bool, bool], _Table] = {}

    def expected(self, link: Link) -> torch.Tensor:
        return link.layout.of(self.reference.values[link.value])

    def in_place_of(self, own: torch.Tensor, link: Link) -> torch.Tensor:
        """The reference's tensor, as the subject would hold it. That is its own if the two are equal."""
        expected = self.expected(link)
        same = expected.dtype == own.dtype and torch.equal(expected, own)
        return own if same else applied(as_held(expected, own), expected)

    def ranked(self, value: int, tensor: torch.Tensor, cut: bool, most: float) -> Iterator[tuple[float, Link]]:
        """The links whose sampled elements are at most so far from the tensor's, the closest first."""
        if cut and (tensor.numel() < _FEWEST_IN_A_SLICE or not self.subject.is_real(value)):
            return
        links, samples = self._table(value, cut)
        own = _compressed(tensor.take(torch.from_numpy(sampled(tensor.numel()))))
        sizes = torch.maximum(samples.norm(dim=1), own.norm())
        distances, order = ((samples - own).norm(dim=1) / sizes).nan_to_num(0).sort(stable=True)
        count = int((distances <= most).sum())
        yield from zip(distances[:count].tolist(), map(links.__getitem__, order[:count].tolist()), strict=True)

    def closest(self, value: int, tensor: torch.Tensor, most: float) -> list[tuple[float, Link]]:
        """The links that are all but equally close, each with its distance. A slice counts only if no whole does."""
        most = most if self.subject.is_real(value) else 0
        for cut in (False, True):
            found = list(self.ranked(value, tensor, cut, most))
            found = [pair for pair in found if pair[0] <= 1.5 * found[0][0] + 1e-7]
            flat = is_flat(tensor)
            if len(found) > 1 or (found and flat):
                few = found[: 0 if flat and cut else 64]
                found = [(relative_error(tensor, self.expected(link)), link) for _, link in few]
            if found := [pair for pair in found if pair[0] <= most]:
                return found
        return []

    def _table(self, value: int, cut: bool) -> _Table:
        shapes, real, reference = self.subject.shapes(value), self.subject.is_real(value), self.reference
        if (shapes, real, cut) not in self._tables:
            count, links, samples = self.subject.values[value].numel(), list[Link](), [torch.zeros(0, SAMPLE)]
            for other in reference.computed:
                tensor = reference.values[other]
                if reference.is_real(other) == real and (tensor.numel() > count if cut else tensor.numel() == count):
                    ways, positions = layouts(reference.shapes(other), shapes, cut)
                    links += [Link(other, layout) for layout in ways]
                    samples.append(_compressed(tensor.take(positions)))
            self._tables[shapes, real, cut] = _Table(links, torch.cat(samples))
        return self._tables[shapes, real, cut]


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether a sample of it has so few different values that resembling it says little."""
    sample = _compressed(tensor.take(torch.from_numpy(sampled(tensor.numel()))))
    return len(sample.unique()) <= 2


def _compressed(sample: torch.Tensor) -> torch.Tensor:
    """So that neither a mask nor an outlier decides a distance by itself."""
    sample = sample.real + sample.imag if sample.is_complex() else sample
    return sample.double().nan_to_num(_HUGE, _HUGE, -_HUGE).asinh()
