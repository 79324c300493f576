"""The evidence about several draws of one signature, as if their values were one."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch.nn.utils.rnn import pad_sequence

from opparity._cases.observation import Slot
from opparity._judge.evidence import Evidence, Excuse, Facts, Scatter, Slope, Tier, Values


class StackedEvidence(Evidence):
    """Of one value, whose draws lie along a new first axis."""

    def __init__(self, slot: Slot, draws: Sequence[Evidence]) -> None:
        self._slot, self._draws, self.inputs = slot, draws, draws[0].inputs

    @cached_property
    def values(self) -> Values:
        return {self._slot: torch.stack([draw.values[self._slot] for draw in self._draws])}

    @property
    def weakness(self) -> str | None:
        return self._draws[0].weakness

    def facts(self, slot: Slot) -> Facts:
        return self._draws[0].facts(slot)

    def spread(self, slot: Slot, tier: Tier) -> torch.Tensor:
        return torch.stack([draw.spread(slot, tier) for draw in self._draws])

    def scatter(self, slot: Slot, tier: Tier) -> Scatter | None:
        found = [scatter for draw in self._draws if (scatter := draw.scatter(slot, tier))]
        stacks = (pad_sequence(list(runs)) for runs in zip(*found, strict=True))
        return Scatter(*stacks) if len(found) == len(self._draws) else None

    def excuses(self, slot: Slot) -> Iterator[Excuse]:
        """An element that a rule may move in its own draw says nothing here."""
        for number, draw in enumerate(self._draws):
            for excuse in draw.excuses(slot):
                where = torch.zeros(self.values[slot].shape, dtype=torch.bool)
                where[number] = excuse.touched
                yield Excuse.anything(excuse.rule, where)

    def slope(self, slot: Slot) -> Slope | None:
        return None
