"""A stored case in the shape of a reference and a judge, so that the checks and verdicts are those of a live run."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import torch
from msgspec.structs import asdict

from opparity._aten.precision import AllowedPrecision, wide
from opparity._cases.buffers import InputBuffers, Inputs
from opparity._cases.case import Case, Tensor
from opparity._cases.observation import Slot, identical
from opparity._cases.values import values_of
from opparity._checks.reference import CallConvention, Reference, run_reference
from opparity._checks.runs import Run
from opparity._checks.trial import Trial
from opparity._goldens.examples import Bounds, Example, Value
from opparity._judge.judge import Judge
from opparity._reference.envelope import Envelope
from opparity._reference.oracles import Oracle, Values

_ALIGNMENT = 16


class _Cotangents:
    def __init__(self, specs: dict[Slot, Tensor]) -> None:
        self.specs = specs

    def fresh(self, device: str) -> dict[Slot, torch.Tensor]:
        return {slot: InputBuffers({"": spec}).fresh(device).tensors[""] for slot, spec in self.specs.items()}


class StoredReference:
    """What the checks read of a `Reference`. Nothing is computed, since this PyTorch is the one on trial."""

    def __init__(self, example: Example, case: Case) -> None:
        """`case` is the example's, perhaps without its backward pass."""
        self.case, self.example = case, example
        self.convention = CallConvention((lambda tensor: tensor) if example.stored.widened else None)
        self.material = InputBuffers.of(case)
        own = example.reference_inputs
        self.values = {name: values_of(spec) for name, spec in own.items()} if own else self.material.values
        self.cotangents = _Cotangents(example.cotangents if case.backward else {})
        self.random = example.generator is not None

    @property
    def differentiable(self) -> bool:
        return any(value is not None for value in self.eager.of_kind("gradient").values())

    @cached_property
    def eager(self) -> Run:
        example, material = self.example, self.material
        kinds = ("output", "input", *("gradient", "second") * bool(self.case.backward))
        seen = {slot: self._thawed(slot, value) for slot, value in example.values.items() if slot.kind in kinds}
        sharers: dict[int | None, list[Slot]] = defaultdict(list)
        for slot, value in seen.items():
            if isinstance(value, torch.Tensor) and value.numel():
                sharers[example.values[slot].stored.memory].append(slot)
        for memory, slots in sharers.items():
            if memory is not None and len(slots) > 1:
                seen |= zip(slots, _in_one_storage([seen[slot] for slot in slots]), strict=True)
        tensors = {slot.name: value for slot, value in seen.items() if slot.kind == "input"}
        buffers = material.buffers | {material.key(name): values_of(spec) for name, spec in example.storages.items()}
        inputs = Inputs(tensors, buffers)
        return Run(self.case, inputs, cast(Any, None), "cpu", seen=seen, rng_after=self._generator_after())

    def _generator_after(self) -> torch.Tensor | None:
        """Where a seed now gives another state, the draws cannot be the same, and no state will match this one."""
        if self.example.generator is None:
            return None
        before, after = map(values_of, self.example.generator)
        return after if identical(before, torch.Generator().manual_seed(self.case.seed).get_state()) else after[:0]

    def _thawed(self, slot: Slot, value: Value) -> Any:
        kind = value.stored.type
        if kind == "unchanged":
            return self.values[slot.name].clone()
        if value.tensor is None:
            return value.plain if kind == "plain" else type(value.stored.type_name or "object", (), {})()
        tensor = InputBuffers({"": value.tensor}).fresh().tensors[""]
        return tensor if kind == "tensor" else tensor.numpy() if kind == "numpy" else tensor.item()


def _in_one_storage(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Side by side. The mutation check asks only whether two tensors have the same storage."""
    sizes = [-(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    moved = []
    for tensor, part in zip(tensors, torch.zeros(sum(sizes), dtype=torch.uint8).split(sizes), strict=True):
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        flat = part.view(tensor.dtype)
        flat[:length] = tensor.as_strided((length,), (1,), 0)
        moved.append(flat.as_strided(tensor.shape, tensor.stride()))
    return moved


class _StoredEnvelope:
    """One value's. Each estimate is read by its name in `Envelope`."""

    def __init__(self, slot: Slot, shape: torch.Size, bounds: Bounds | None, wider: Callable[[str], Any]) -> None:
        self._slot, self._shape, self._bounds, self._wider = slot, shape, bounds, wider
        self.diverged = bounds is not None and bounds.diverged

    def __getattr__(self, name: str) -> Values:
        spec = self._bounds.envelope.get(name) if self._bounds else None
        bound = values_of(spec).double() if spec else torch.zeros(self._shape, dtype=torch.float64)
        wider = self._wider(name)
        return vars(self).setdefault(name, {self._slot: bound if wider is None else torch.maximum(bound, wider)})


class _StoredJudge(Judge):
    def __init__(self, trial: "StoredTrial") -> None:
        self._trial, self._reference = trial, cast(StoredReference, trial.reference)
        inputs, seed = self._reference.values, trial.case.seed
        super().__init__(cast(Any, None), trial.eager.seen, inputs, trial.settings, trial.grants, seed)

    @cached_property
    def oracle(self) -> Oracle:
        example, doubts = self._reference.example, self._reference.example.stored.doubts
        bounds = {slot: value.bounds for slot, value in example.values.items() if value.bounds}
        untouched = (slot for slot, value in example.values.items() if value.stored.type == "unchanged")
        values = {slot: (given := self._inputs[slot.name]).to(wide(given.dtype)) for slot in untouched}
        oracle = SimpleNamespace(
            values=values | {slot: values_of(each.oracle) for slot, each in bounds.items()},
            unrecorded={slot: values_of(each.unrecorded) for slot, each in bounds.items() if each.unrecorded},
            weakness=doubts.weakness,
            accumulates=doubts.accumulates,
            normalises=doubts.normalises,
            reads_numbers=False,
            audit=SimpleNamespace(**asdict(doubts), dividend_roundings={}, empty_rows=False, subnormals=False),
        )
        return cast(Oracle, oracle)

    def envelope(self, slot: Slot) -> Envelope:
        if slot not in self._envelopes:
            shape, bounds = self.oracle.values[slot].shape, self._reference.example.values[slot].bounds
            stored = _StoredEnvelope(slot, shape, bounds, lambda name: self._granted(slot, name))
            self._envelopes[slot] = cast(Envelope, stored)
        return self._envelopes[slot]

    def _granted(self, slot: Slot, name: str) -> torch.Tensor | None:
        """A lower precision that is granted now was not when recording. Only the width comes from this machine."""
        if self._grants == AllowedPrecision() or name not in ("first", "rough", "full"):
            return None
        exact = self.oracle.values[slot]
        live = self._live.oracle.values.get(slot) if self._live else None
        if self._live is None or live is None or live.shape != exact.shape:
            return torch.full(exact.shape, torch.inf, dtype=torch.float64)
        return getattr(self._live.envelope(slot), name)[slot]

    @cached_property
    def _live(self) -> Judge | None:
        trial = self._trial
        try:
            reference: Reference = run_reference(trial.subject, trial.case, trial.settings.device)
        except Exception:
            return None
        reference.cotangents = trial.reference.cotangents
        parts = (trial.got, trial.again, trial.target, trial.settings, trial.grants)
        return Trial(trial.subject, reference, *parts, plain_eager=False).judge


@dataclass
class StoredTrial(Trial):
    live_reference = False

    @cached_property
    def judge(self) -> Judge:
        return _StoredJudge(self)
