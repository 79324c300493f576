"""The evidence about one case, worked out from a reference that can be run again. Each part is made on first use."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opparity._aten.precision import AllowedPrecision, differs, inexact, wide
from opparity._aten.undefined import Choice
from opparity._cases.observation import Experiment, Observation, Slot, as_tensor
from opparity._judge.comparison import slack_of
from opparity._judge.evidence import WIDTH, Evidence, Excuse, Facts, Scatter, Slope, Tier, Values
from opparity._reference.envelope import Envelope
from opparity._reference.memory import Diverged
from opparity._reference.noise import Perturbation
from opparity._reference.oracles import Edit, Oracle, oracle_for

_EAGER_RERUNS = 4
_TIE_MARGIN = 4
"""A subject's own mix of winners may move an element this many times as far as any that was tried."""


class LiveEvidence(Evidence):
    def __init__(
        self,
        experiment: Experiment,
        eager: Observation,
        inputs: Mapping[str, torch.Tensor],
        grants: AllowedPrecision,
        seed: int,
        on_trial: bool,
        slope: Callable[[Slot], Slope | None] | None,
        device: str | None = None,
    ) -> None:
        """`on_trial` says that eager itself is the subject. `slope` is given if the reference is PyTorch's operator."""
        self._experiment, self._eager, self.inputs, self._grants = experiment, eager, inputs, grants
        self._seed, self._on_trial, self._slope, self._device = seed, on_trial, slope, device
        self._envelopes: dict[Slot | str, Envelope] = {}

    @cached_property
    def oracle(self) -> Oracle:
        return oracle_for(self._experiment, self._grants, self._eager, self._device)

    @property
    def values(self) -> Values:
        return self.oracle.values

    @property
    def weakness(self) -> str | None:
        return self.oracle.weakness

    def facts(self, slot: Slot) -> Facts:
        return self.oracle.facts(slot)

    def spread(self, slot: Slot, tier: Tier) -> torch.Tensor:
        return getattr(self._envelope(slot), tier)[slot]

    def least_spreads(self, slot: Slot) -> Iterable[torch.Tensor]:
        return self._envelope(slot).at_least(slot)

    def scatter(self, slot: Slot, tier: Tier) -> Scatter:
        return self._envelope(slot).scatter(slot, tier)

    def suspects(self, slot: Slot) -> Iterable[tuple[str, torch.Tensor]]:
        return self.oracle.suspects(slot)

    def slope(self, slot: Slot) -> Slope | None:
        return self._slope(slot) if self._slope else None

    def excuses(self, slot: Slot) -> Iterator[Excuse]:
        exact, eager = self.values[slot], as_tensor(self._eager.get(slot))
        assert eager is not None
        out_of_range = []
        for rule, choice in self.oracle.choices(slot):
            if rule == "range":
                out_of_range += [run for (run,) in choice.variants]
            else:
                yield _followed(rule, slot, exact, choice)
        if slot.kind == "second" and (first := Slot("gradient", slot.name)) in self.values:
            # A gradient that is open has no derivative of its own.
            open_choices = (pair for pair in self.oracle.choices(first) if not pair[1].bounded)
            yield from (_followed(rule, first, self.values[first], choice) for rule, choice in open_choices)
        if slot.kind in ("gradient", "second"):
            yield from self._without_derivative(slot)
        limited = (Perturbation(self._seed, limited=True, inside=inside, rounded=True) for inside in (False, True))
        excuse = _range(exact, [*out_of_range, *self._reruns(slot, *limited)], eager.dtype)
        # Eager on trial has no other run beside it to show where the overflow inside its kernel leads.
        yield Excuse.anything("range", excuse.touched) if self._on_trial else excuse
        yield _beyond_slack(
            Excuse.up_to("flushed-subnormal", exact, self._reruns(slot, Perturbation(flushed=True))), exact, eager.dtype
        )
        if self.oracle.may_diverge(slot) and self._envelope(slot).diverges(slot):
            yield Excuse.anything("other-course", torch.ones(exact.shape, dtype=torch.bool))
        if inexact(eager.dtype) and eager.shape == exact.shape and not self._on_trial:
            yield from self._other_eager_runs(slot, eager)

    def _other_eager_runs(self, slot: Slot, eager: torch.Tensor) -> Iterator[Excuse]:
        first = eager.to(wide(eager.dtype))
        if self.facts(slot).reads_numbers:
            for run in _like(first, slot, [self._in_single_precision]):
                yield Excuse.within("python-float32", WIDTH * (run - first).abs().nan_to_num(0, 0, 0))
        if self._slope:
            # A kernel of PyTorch's that reads stale memory can be right in the one run that the subject is held to.
            for run in _like(first, slot, self._eager_again):
                same = ~differs(run, first) | ((run - first).abs() <= slack_of(first, eager.dtype))
                yield Excuse.anything("eager-varies", ~same)

    def _without_derivative(self, slot: Slot) -> Iterator[Excuse]:
        """A gradient is open where it depends on a NaN. An infinite output may count, or not, or make a NaN."""
        exact = self.values[slot]
        outputs = {key: values for key, values in self.values.items() if key.kind == "output" and inexact(values.dtype)}
        nans = {name: mask for name in self.inputs if (mask := self.input(name).isnan()).any()}
        spoilt = {key: values.isnan() for key, values in outputs.items() if values.isnan().any()}
        infinite = {key: values.isinf() for key, values in outputs.items() if values.isinf().any()}
        if nans or spoilt:
            edits = [({}, spoilt, torch.nan), *((nans, {}, value) for value in (1000, -1000) if nans)]
            yield _followed("no-derivative", slot, exact, Choice(self._edited(slot, edits), bounded=False))
        if infinite:
            runs = self._edited(slot, [({}, infinite, torch.nan), ({}, infinite, 0)])
            yield _followed("no-derivative", slot, exact, Choice(runs))

    def _edited(self, slot: Slot, edits: Sequence[Edit]) -> list[list[torch.Tensor]]:
        runs = []
        for edit in edits:
            with contextlib.suppress(Diverged):
                runs.append([self.oracle.edited(slot, edit)])
        return runs

    def _envelope(self, slot: Slot) -> Envelope:
        """One for all the values of a kind, except that few inputs are written."""
        group = slot if slot.kind == "input" else slot.kind
        if group not in self._envelopes:
            slots = [other for other in self.values if group in (other, other.kind)]
            self._envelopes[group] = Envelope(self.oracle, slots, self._seed)
        return self._envelopes[group]

    def _reruns(self, slot: Slot, *styles: Perturbation) -> list[torch.Tensor]:
        runs = (self._envelope(slot).rerun(style, keep=True) for style in styles)
        return [run[slot] for run in runs if slot in run]

    @cached_property
    def _eager_again(self) -> list[Observation]:
        """All are kept, so that each run is handed other memory."""
        return [self._experiment().run() for _ in range(_EAGER_RERUNS)]

    @cached_property
    def _in_single_precision(self) -> Observation:
        """A run in which `.item()` gives a float32, as in a graph. Empty if the reference objects."""
        staged = self._experiment()
        with contextlib.suppress(Exception), _SingleItems(), np.errstate(all="ignore"):
            return staged.run()
        return {}


class _SingleItems(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        narrow = func is torch.Tensor.item and isinstance(result, float) and args[0].dtype != torch.float64
        return np.float32(result) if narrow else result


def _like(first: torch.Tensor, slot: Slot, runs: Sequence[Observation]) -> list[torch.Tensor]:
    values = (as_tensor(run.get(slot)) for run in runs)
    return [value.to(first.dtype) for value in values if value is not None and value.shape == first.shape]


def _followed(rule: str, slot: Slot, exact: torch.Tensor, choice: Choice) -> Excuse:
    """What the variants of a value allow. If none could be run, nothing is known of it."""
    runs = [run for (run,) in choice.variants]
    moved = (
        torch.stack([differs(run, exact) for run in runs]).any(0) if runs else torch.ones(exact.shape, dtype=torch.bool)
    )
    if not (choice.bounded and runs and inexact(exact.dtype)):
        return Excuse.anything(rule, moved)
    if rule == "overflow-order" and slot.kind in ("gradient", "second"):
        # Each sum may overflow or not on its own, and a gradient mixes them in more ways than the variants do. So an
        # element that they move may vanish or be no number. It may go either way only as far as they give it new terms.
        gained = torch.stack([(run - exact).abs().nan_to_num(0, 0, 0) * (run != 0) for run in runs]).max()
        reach, mixed = Excuse.up_to(rule, exact, [*runs, exact.where(~moved, 0)]), moved * _TIE_MARGIN * gained
        return Excuse(rule, reach.below + mixed, reach.above + mixed, Excuse.anything(rule, moved).non_finite)
    if rule != "ties":
        return Excuse.up_to(rule, exact, runs)._replace(nans=choice.nans)
    moves = torch.stack(runs) - exact
    sizes = moves.abs().nan_to_num(0, 0, 0)
    reached = moved if choice.complete or slot.kind == "output" else torch.ones_like(moved)
    totals = moves.nan_to_num(0, 0, 0).reshape(len(runs), -1).sum(1).abs()
    keeps_total = bool((totals <= 1e-9 * sizes.sum()).all())
    return Excuse.within(rule, reached * _TIE_MARGIN * sizes.max())._replace(keeps_total=keeps_total)


def _range(exact: torch.Tensor, runs: list[torch.Tensor], dtype: torch.dtype) -> Excuse:
    """What overflow and underflow may make of a value, given some runs in which they happen.

    Other terms may leave the range than in these runs. So an element that they move may also vanish, or move twice as
    far from zero, but its sign changes only as far as it does in them.
    """
    excuse = _beyond_slack(Excuse.up_to("range", exact, runs), exact, dtype)
    if not exact.is_floating_point():
        return excuse
    vanishing = exact.abs().nan_to_num(0, 0, 0) * excuse.touched
    below = torch.where(exact > 0, torch.maximum(excuse.below, vanishing), 2 * excuse.below)
    above = torch.where(exact < 0, torch.maximum(excuse.above, vanishing), 2 * excuse.above)
    either = Excuse.up_to(
        "range", exact, [exact.where(~excuse.touched, value) for value in (torch.nan, exact * torch.inf)]
    )
    return Excuse("range", below, above, excuse.non_finite | either.non_finite)


def _beyond_slack(excuse: Excuse, exact: torch.Tensor, dtype: torch.dtype) -> Excuse:
    """Without the moves that any rounding makes."""
    slack = slack_of(exact, dtype)
    return excuse._replace(
        below=excuse.below.where(excuse.below > slack, 0), above=excuse.above.where(excuse.above > slack, 0)
    )
