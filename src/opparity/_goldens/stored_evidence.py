"""The evidence about one case, as a golden holds it."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import torch

from opparity._aten.precision import wide
from opparity._cases.observation import Slot
from opparity._cases.values import values_of
from opparity._goldens import schema
from opparity._goldens.examples import Example
from opparity._goldens.store import TIERS
from opparity._judge.evidence import WIDTH, Evidence, Excuse, Facts, Scatter, Slope, Tier, Values

_DRIFTS = 4


class StoredEvidence(Evidence):
    def __init__(
        self, example: Example, inputs: Mapping[str, torch.Tensor], widened: Callable[[], Evidence | None] | None
    ) -> None:
        """`widened` is given when a lower precision is granted now than was when recording. Only its width is used."""
        self._example, self.inputs, self._widened = example, inputs, widened

    @cached_property
    def values(self) -> Values:
        stored = self._example.values
        unchanged = {slot: self.inputs.get(slot.name) for slot in stored if stored[slot].stored.type == "unchanged"}
        values = {slot: given.to(wide(given.dtype)) for slot, given in unchanged.items() if given is not None}
        return values | {slot: values_of(value.bounds.oracle) for slot, value in stored.items() if value.bounds}

    @property
    def weakness(self) -> str | None:
        return self._example.stored.doubts.weakness

    def facts(self, slot: Slot) -> Facts:
        if self._example.version < 3:
            doubts = self._example.stored.doubts
            return Facts(doubts.accumulates, doubts.normalises, doubts.poles, doubts.transforms)
        return Facts(*(name in self._bounds(slot).facts for name in Facts._fields))

    def spread(self, slot: Slot, tier: Tier) -> torch.Tensor:
        stored = self._tensor(slot, self._bounds(slot).envelope.get(TIERS[tier], ""))
        # Up to version 2, the drift of a long sum was stored apart.
        stored = stored + self._tensor(slot, self._bounds(slot).envelope.get("drift", "")) * _DRIFTS / WIDTH
        if self._widened is None:
            return stored
        live = self._widened()
        if live is None or slot not in live.values or live.values[slot].shape != stored.shape:
            return stored + torch.inf
        return torch.maximum(stored, live.spread(slot, tier))

    def scatter(self, slot: Slot, tier: Tier) -> Scatter | None:
        bounds = self._example.values[slot].bounds
        if not (bounds and bounds.scatter):
            return None
        if self._widened is None:
            return Scatter(*map(values_of, bounds.scatter))
        live = self._widened()
        fits = live is not None and slot in live.values and live.values[slot].shape == bounds.oracle.shape
        return live.scatter(slot, tier) if live and fits else None

    def excuses(self, slot: Slot) -> Iterator[Excuse]:
        if self._example.version < 3:
            yield from self._from_flags(slot)
        for each in self._bounds(slot).excuses:
            below, above, bits = (self._tensor(slot, key) for key in (each.below, each.above, each.non_finite))
            yield Excuse(each.rule, below, above, bits.to(torch.uint8), each.keeps_total, each.nans)

    def slope(self, slot: Slot) -> Slope | None:
        bounds = self._example.values[slot].bounds
        return bounds.slope if bounds else None

    def _from_flags(self, slot: Slot) -> Iterator[Excuse]:
        """Versions 1 and 2 hold flags for the whole case, which cannot be narrowed to elements now."""
        doubts, bounds, exact = self._example.stored.doubts, self._bounds(slot), self.values[slot]
        everywhere = Excuse.anything("old-golden", torch.ones(exact.shape, dtype=torch.bool))
        outputs = [values for key, values in self.values.items() if key.kind == "output"]
        derivative = slot.kind in ("gradient", "second")
        undefined = any(self.input(name).isnan().any() for name in self.inputs)
        undefined = undefined or not all(values.isfinite().all() for values in outputs)
        if doubts.doubt or bounds.diverged or (derivative and (doubts.ties or undefined)):
            yield everywhere
        if doubts.window_ties and (derivative or exact.dtype == torch.int64):
            yield everywhere._replace(keeps_total=doubts.only_selects)
        moved = self._tensor(slot, bounds.envelope.get("range_error", "")) > 0
        yield Excuse.anything("range", moved | doubts.squares_out_of_range)

    def _bounds(self, slot: Slot) -> schema.Bounds:
        return self._example.values[slot].stored.bounds or schema.Bounds(schema.Array("", "float64", ()))

    def _tensor(self, slot: Slot, key: str) -> torch.Tensor:
        if key and (bounds := self._example.values[slot].bounds):
            return values_of(bounds.tensors[key]).double()
        return torch.zeros(self.values[slot].shape, dtype=torch.float64)
