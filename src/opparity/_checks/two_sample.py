"""A two-sample test in two stages. `docs/random.md` gives the reasoning.

The screen may look at its samples in any way, since all it does is name one event. Only the
confirmation, on fresh samples, can raise an alarm.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

FALSE_ALARM = 1e-10
"""The most that one confirmation can have."""
MOST_PAIRS = 240
_STAKES = np.array([0.5, 0.95])
_HOPELESS = 0.1
_SUSPICIOUS = 2.3
"""In units of 1 / sqrt(samples). One honest statistic in a hundred gets there, which costs only time."""
_LARGEST = 1e300


class Suspicion(NamedTuple):
    """`sign * statistic` passes `threshold + margin` in the subject more often than `threshold` in the reference."""

    statistic: int
    sign: int
    threshold: float
    margin: float

    def in_subject(self, value: float) -> bool:
        return not self.sign * value <= self.threshold + self.margin

    def in_reference(self, value: float) -> bool:
        return not self.sign * value <= self.threshold


class Evidence(NamedTuple):
    """How often the event happened on each side."""

    samples: int
    subject: int
    reference: int


def screen(subject: torch.Tensor, reference: torch.Tensor, margins: torch.Tensor) -> Suspicion | None:
    """The widest gap between the two sides' distribution functions, if it is wide. Each row is one statistic."""
    count, samples = subject.shape
    mine = (torch.cat([subject, -subject]) - margins.repeat(2)[:, None]).nan_to_num(_LARGEST, _LARGEST, -_LARGEST)
    theirs = torch.cat([reference, -reference]).nan_to_num(_LARGEST, _LARGEST, -_LARGEST)
    pooled = torch.cat([mine, theirs], 1).sort(1).values
    cuts = pooled[:, :-1, None]
    gaps = (mine[:, None] > cuts).sum(2) - (theirs[:, None] > cuts).sum(2)
    # The last of equal cuts, so that the threshold lies in open space and not on an atom.
    gaps = gaps.masked_fill((pooled[:, :-1] == pooled[:, 1:]) | ~margins.repeat(2).isfinite()[:, None], 0)
    row, cut = divmod(int(gaps.argmax()), gaps.size(1))
    if gaps[row, cut] < _SUSPICIOUS * math.sqrt(samples):
        return None
    low, high = pooled[row, cut : cut + 2].tolist()
    threshold = low + min(high - low, 4 * abs(low) + 1) / 2
    return Suspicion(row % count, 1 if row < count else -1, threshold, margins[row % count].item())


def confirm(events: Iterable[tuple[bool, bool]]) -> Evidence | None:
    """Bet that the event is commoner in the subject, given whether it happened in each on fresh samples.

    If it is not, the wealth is a non-negative supermartingale that starts at 1, so by Ville's
    inequality it ever reaches 1 / FALSE_ALARM with a probability of at most FALSE_ALARM.
    """
    wealth, subject, reference = np.ones(len(_STAKES)), 0, 0
    for samples, (mine, theirs) in enumerate(events, 1):
        subject, reference = subject + mine, reference + theirs
        wealth *= 1 + _STAKES * (mine - theirs)
        if wealth.mean() >= 1 / FALSE_ALARM:
            return Evidence(samples, subject, reference)
        if wealth.mean() < _HOPELESS or subject - reference < 0.2 * samples - 4:
            break
    return None
