"""A stored case as a reference: what the checks read of it, with nothing computed."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers, Inputs
from opparity._cases.case import Case
from opparity._cases.observation import Slot, identical
from opparity._cases.values import values_of
from opparity._checks.calls import Call
from opparity._checks.reference import CallConvention
from opparity._checks.runs import Cotangents, Run
from opparity._checks.subject import Subject
from opparity._goldens.examples import Example, Value

_ALIGNMENT = 16


class StoredReference:
    def __init__(self, subject: Subject, example: Example, case: Case) -> None:
        """`case` is the example's, perhaps in other layouts, in another form or without its backward pass."""
        self.case, self.example, self._call = case, example, Call(subject.reference, case, subject.objects)
        self.convention = CallConvention((lambda tensor: tensor) if example.stored.widened else None)
        self.material = InputBuffers.of(case)
        own = example.reference_inputs
        self.values = {name: values_of(spec) for name, spec in own.items()} if own else self.material.values
        self.cotangents: Cotangents = Cotangents(case, example.cotangents if case.backward else {})
        self.random = example.generator is not None

    @property
    def differentiable(self) -> bool:
        return any(value is not None for value in self.eager.of_kind("gradient").values())

    @cached_property
    def eager(self) -> Run:
        example, material = self.example, self.material
        kinds = ("output", "input", "gradient", "second") if self.case.backward else ("output", "input")
        stored = {slot: value for slot, value in example.values.items() if slot.kind in kinds}
        seen = {
            slot: self._loaded(slot, value)
            for slot, value in stored.items()
            if slot.kind == "output" or slot.name in self.values
        }
        sharers: dict[int | None, list[Slot]] = defaultdict(list)
        for slot, value in seen.items():
            if isinstance(value, torch.Tensor) and value.numel():
                sharers[example.values[slot].stored.memory].append(slot)
        for memory, slots in sharers.items():
            if memory is not None and len(slots) > 1:
                seen |= zip(slots, _in_one_storage([seen[slot] for slot in slots]), strict=True)
        tensors = {slot.name: value for slot, value in seen.items() if slot.kind == "input"}
        written = {name: spec for name, spec in example.storages.items() if name in material.specs}
        buffers = material.buffers | {material.key(name): values_of(spec) for name, spec in written.items()}
        inputs = Inputs(tensors, buffers)
        return Run(self.case, inputs, self._call, "cpu", seen=seen, rng_after=self._generator_after())

    def _generator_after(self) -> torch.Tensor | None:
        """Where a seed now gives another state, the draws cannot be the same, and no state will match this one."""
        if self.example.generator is None:
            return None
        before, after = map(values_of, self.example.generator)
        return after if identical(before, torch.Generator().manual_seed(self.case.seed).get_state()) else after[:0]

    def _loaded(self, slot: Slot, value: Value) -> Any:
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
