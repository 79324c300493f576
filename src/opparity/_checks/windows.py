"""Judges a large value through windows, each a smaller call of the reference with evidence of its own.

A sample is judged in full, and says how far from eager rounding may take an element. Every element is compared with
eager's, and those that are further go into more windows.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import torch

from opparity._aten.precision import differs, inexact
from opparity._cases.observation import Slot, as_tensor, identical
from opparity._checks.cuts import Cut, Indices
from opparity._checks.reference import LiveReference
from opparity._core.settings import Settings
from opparity._judge.comparison import Window, compared, slack_of
from opparity._judge.evidence import WIDTH, Evidence, Tier
from opparity._judge.judge import Part, Verdict, judge
from opparity._judge.screening import Screen

FEWEST_ELEMENTS = 2**19
"""A value with more is judged through windows."""
_SAMPLE, _POINTWISE_SAMPLE, _WINDOW = 2**12, 2**14, 2**17
_COSTLY_WINDOW, _SMALL_SAMPLE = 2**21, 2**6
"""Where each element sums very many terms, as in a weight's gradient, the sample is smaller."""
_TIERS: tuple[Tier, ...] = ("quick", "with_internals")
_SHARE = 0.75
"""Of the error that the sample's typical element is allowed. An element that is closer to eager's is right."""
Latest = dict[Hashable, tuple[LiveReference, Evidence]]
"""The last window of a trial, by its key. The gradients of several inputs often have the same."""


class _NotApart(Exception):
    """A window does not give what the whole call gave, so the elements depend on each other after all."""


class Windows:
    def __init__(
        self,
        slot: Slot,
        got: torch.Tensor,
        eager: torch.Tensor,
        cut: Cut,
        evidence_of: Callable[[LiveReference], Evidence],
        settings: Settings,
        latest: Latest,
    ) -> None:
        self._slot, self._got, self._eager, self._cut = slot, got, eager, cut
        self._evidence_of, self._settings, self._latest = evidence_of, settings, latest
        self._dice = torch.Generator().manual_seed(settings.seed)
        self._lengths = {0: _POINTWISE_SAMPLE} if cut.pointwise else _lengths(cut)

    def verdict(self, measure: bool) -> Verdict | None:
        """None if the value has to be judged as a whole."""
        if not self._cut.pointwise and all(self._cut.shape[axis] == n for axis, n in self._lengths.items()):
            return None
        try:
            return self._verdict(measure)
        except _NotApart:
            return None

    def _verdict(self, measure: bool) -> Verdict:
        screen = None if identical(self._got, self._eager) else Screen(self._got, self._eager, self._cut.pointwise)
        sample = {axis: self._sampled(axis, screen) for axis in self._lengths}
        verdict, evidence = self._judged(sample, measure, "sample")
        if screen is None or verdict.deviation:
            return verdict
        for indices in self._windows(screen.beyond(self._limit(screen, sample, evidence))):
            if self._cut.pointwise and len(indices[0]) > _POINTWISE_SAMPLE:
                indices = {0: self._unsettled(indices[0])}
                if not len(indices[0]):
                    continue
            found, _ = self._judged(indices, measure=False, part="furthest")
            if found.deviation:
                return found
            verdict = replace(
                verdict, doubt=verdict.doubt or found.doubt, difference=verdict.difference or found.difference
            )
        return verdict

    def _sampled(self, axis: int, screen: Screen | None) -> torch.Tensor:
        """At random, with the last index and the few that differ most, since a fault may keep to one row."""
        length = self._got.numel() if self._cut.pointwise else self._cut.shape[axis]
        count = min(self._lengths[axis], length)
        if count == length:
            return torch.arange(length)
        chosen = [screen.furthest(axis, -(-count // 8))] if screen else []
        chosen += [torch.tensor([length - 1]), torch.randint(length, (4 * count,), generator=self._dice)]
        return torch.tensor(sorted(list(dict.fromkeys(torch.cat(chosen).tolist()))[:count]))

    def _judged(self, indices: Indices, measure: bool, part: Part) -> tuple[Verdict, Evidence]:
        slot, got, whole = self._slot, self._cut.of(self._got, indices), self._cut.of(self._eager, indices)
        reference, evidence = self._call(indices)
        eager = as_tensor(reference.eager.seen.get(slot))
        if eager is None or eager.shape != whole.shape:
            raise _NotApart
        if judge(slot, whole, eager, evidence, self._settings, part="furthest").deviation:
            raise _NotApart
        verdict = judge(slot, got, whole, evidence, self._settings, measure, part=part)
        window = Window(self._cut.shape, indices, self._cut.pointwise)
        deviation = verdict.deviation and replace(verdict.deviation, window=window)
        difference = verdict.difference and (verdict.difference[0], replace(verdict.difference[1], window=window))
        # The sample stands for the whole value beside the others of its call.
        times = self._got.numel() // got.numel()
        verdict = replace(verdict, judged=verdict.judged * times, unjudged=verdict.unjudged * times)
        return replace(verdict, deviation=deviation, difference=difference), evidence

    def _unsettled(self, positions: torch.Tensor) -> torch.Tensor:
        """The elements of a pointwise value that the cheap envelopes leave, so that only they get the dearest."""
        slot, indices = self._slot, {0: positions}
        reference, evidence = self._call(indices)
        got, whole = self._cut.of(self._got, indices), self._cut.of(self._eager, indices)
        exact, eager = evidence.values.get(slot), as_tensor(reference.eager.seen.get(slot))
        if exact is None or eager is None or not exact.shape == eager.shape == got.shape:
            return positions
        c = compared(got, exact, whole, lambda: evidence.facts(slot))
        left = c.error > c.slack
        for tier in _TIERS:
            if left.sum() > _POINTWISE_SAMPLE:
                left &= c.error > c.allowed(evidence.spread(slot, tier))
        return positions[left | differs(eager, whole)]

    def _call(self, indices: Indices) -> tuple[LiveReference, Evidence]:
        if (key := self._cut.key(indices)) not in self._latest:
            self._latest.clear()
            try:
                reference = self._cut.reference(indices)
            except Exception as error:
                raise _NotApart from error
            self._latest[key] = reference, self._evidence_of(reference)
        return self._latest[key]

    def _limit(self, screen: Screen, sample: Indices, evidence: Evidence) -> float:
        """The distance from eager that needs no evidence, by the cheapest envelope that covers every element."""
        exact = evidence.values.get(self._slot)
        if exact is None or not inexact(self._got.dtype):
            return 0
        slack, sizes = slack_of(exact, self._got.dtype).flatten(), screen.sizes(self._positions(sample))

        def limit(allowed: torch.Tensor) -> float:
            ratios = (allowed / sizes)[(allowed / sizes).isfinite() & (exact.flatten() != 0)]
            # A pointwise element has no row to say how large its terms are, so the least that any is allowed counts.
            rank = 1 + int((len(ratios) - 1) * (0.02 if self._cut.pointwise else 0.5))
            return _SHARE * ratios.kthvalue(rank).values.item() if len(ratios) else 0

        found, tiers = limit(slack), (evidence.spread(self._slot, tier) for tier in _TIERS)
        spreads = itertools.chain(evidence.least_spreads(self._slot), tiers)
        while screen.largest > found and (spread := next(spreads, None)) is not None:
            found = limit(slack + WIDTH * spread.flatten())
        return found

    def _positions(self, indices: Indices) -> torch.Tensor:
        """In the flattened value."""
        if self._cut.pointwise:
            return indices[0]
        positions = torch.zeros((), dtype=torch.int64)
        for axis, length in enumerate(self._cut.shape):
            positions = positions[..., None] * length + (indices[axis] if axis in indices else torch.arange(length))
        return positions.flatten()

    def _windows(self, chunks: Iterator[torch.Tensor]) -> Iterator[Indices]:
        """Between them they hold all these positions. The first is small, as the furthest element is often wrong."""
        waiting, most = torch.zeros(0, dtype=torch.int64), 1
        for chunk in chunks:
            waiting = torch.cat([waiting, chunk])
            while len(waiting) >= most:
                indices, waiting = self._around(waiting, most)
                most = _WINDOW
                yield indices
        while len(waiting):
            indices, waiting = self._around(waiting, most)
            yield indices

    def _around(self, positions: torch.Tensor, most: int) -> tuple[Indices, torch.Tensor]:
        """A window that starts with the first of the positions, and those that it leaves out."""
        if self._cut.pointwise:
            return {0: positions[:most]}, positions[most:]
        places, inside, indices = torch.unravel_index(positions, self._cut.shape), torch.ones_like(positions).bool(), {}
        for axis, length in self._lengths.items():
            wanted = dict.fromkeys(places[axis][inside][:most].tolist())
            indices[axis] = torch.tensor(sorted(list(wanted)[: 2 * length]))
            inside &= torch.isin(places[axis], indices[axis])
        return indices, positions[~inside]


def _lengths(cut: Cut) -> dict[int, int]:
    """Halves the axis that saves the most, until the call is small or the window is no more than a sample."""
    lengths = {axis: cut.shape[axis] for axis in cut.ties}

    def window(each: dict[int, int]) -> int:
        return math.prod(each.get(axis, length) for axis, length in enumerate(cut.shape))

    while (elements := cut.elements(lengths)) > _WINDOW:
        least = _SAMPLE if elements <= _COSTLY_WINDOW else _SMALL_SAMPLE
        halved = (lengths | {axis: length // 2} for axis, length in lengths.items() if length > 1)
        if not (options := [each for each in halved if window(each) >= least]):
            break
        lengths = min(options, key=cut.elements)
    return lengths
