"""Running a call forward and backward, and collecting what it leaves behind."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from opparity._cases.buffers import InputBuffers, Inputs
from opparity._cases.case import Case, Drawn, Tensor
from opparity._cases.observation import Observation, Slot, outputs_of
from opparity._checks.calls import Call
from opparity._checks.subject import state_of


class BackwardError(Exception):
    """The forward pass worked and the backward pass raised the cause of this."""


class Cotangents:
    """The incoming gradients of one case. The first run settles them, and every later run gets copies."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.specs: dict[Slot, Tensor] = {}
        self._materials: dict[Slot, InputBuffers] = {}

    def settle(self, values: Observation) -> None:
        assert self._case.backward is not None
        for slot, value in values.items():
            if slot not in self.specs and isinstance(value, torch.Tensor) and value.requires_grad:
                drawn = Drawn("cotangent", self._case.seed + len(self.specs))
                self.specs[slot] = Tensor(tuple(value.shape), value.dtype, drawn).laid_out(
                    self._case.backward.cotangent
                )
                self._materials[slot] = InputBuffers({"": self.specs[slot]})

    def fresh(self, device: str) -> dict[Slot, torch.Tensor]:
        return {slot: material.fresh(device).tensors[""] for slot, material in self._materials.items()}


@dataclass
class Run:
    case: Case
    inputs: Inputs
    call: Call
    device: str
    cotangents: dict[Slot, torch.Tensor] = field(default_factory=dict)
    seen: Observation = field(default_factory=dict)
    """A gradient is None when none reached its tensor."""
    rng_after: torch.Tensor | None = None

    @property
    def arguments(self) -> list[torch.Tensor]:
        return [self.inputs.tensors[name] for name in self.case.arguments]

    @property
    def leaves(self) -> dict[str, torch.Tensor]:
        return {name: self.inputs.tensors[name] for name, spec in self.case.tensors.items() if spec.requires_grad}

    def of_kind(self, kind: str) -> Observation:
        return {slot: value for slot, value in self.seen.items() if slot.kind == kind}


def execute(
    runs: Sequence[Run], forward: Callable[..., Sequence[Any]], seed: int, settle: Cotangents | None = None
) -> None:
    """Fill in `seen` for runs that share one forward function and one backward mode."""
    seed_everything(seed, runs[0].device)
    tensors = [tensor for run in runs for tensor in run.arguments]
    # A factory has no tensor to take its device from.
    with contextlib.nullcontext() if tensors or runs[0].device == "cpu" else torch.device(runs[0].device):
        results = forward(*tensors)
    for run, result in zip(runs, results, strict=True):
        run.seen = outputs_of(result)
    runs[0].rng_after = torch.get_rng_state()
    if runs[0].case.backward is not None:
        try:
            _backward(runs, settle)
        except Exception as error:
            raise BackwardError from error
    for run in runs:
        state = {} if run.call.owner is None else {f"self.{n}": t for n, t in state_of(run.call.owner).items()}
        run.seen |= {Slot("input", name): state.get(name, tensor) for name, tensor in run.inputs.tensors.items()}


def execute_alone(run: Run, seed: int, settle: Cotangents | None = None) -> Run:
    execute([run], lambda *tensors: [run.call.forward(*tensors)], seed, settle)
    return run


def seed_everything(seed: int, device: str) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def _backward(runs: Sequence[Run], settle: Cotangents | None) -> None:
    assert runs[0].case.backward is not None
    mode = runs[0].case.backward.mode
    for source, kind in (("output", "gradient"), ("gradient", "second"))[: 2 if mode == "second" else 1]:
        if settle is not None:
            settle.settle(runs[0].of_kind(source))
            runs[0].cotangents = settle.fresh(runs[0].device)
        pairs = [pair for run in runs for pair in _weighted(run, source)]
        slots = [(run, Slot(kind, name), leaf) for run in runs for name, leaf in run.leaves.items()]  # type: ignore[arg-type]
        gradients = _gradients(pairs, [leaf for _, _, leaf in slots], mode if kind == "gradient" else "plain")
        for (run, slot, _), gradient in zip(slots, gradients, strict=True):
            run.seen[slot] = gradient


def _weighted(run: Run, kind: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each differentiable value with its cotangent. One of another shape is left to the forward check."""
    pairs = [(run.seen.get(slot), weights) for slot, weights in run.cotangents.items() if slot.kind == kind]
    return [
        (value, weights.to(value.device, value.dtype))
        for value, weights in pairs
        if isinstance(value, torch.Tensor) and value.requires_grad and value.shape == weights.shape
    ]


def _gradients(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], leaves: list[torch.Tensor], mode: str
) -> Sequence[torch.Tensor | None]:
    if not (pairs and leaves):
        return [None] * len(leaves)
    values, weights = zip(*pairs, strict=True)
    if mode not in ("twice", "reentrant"):
        return torch.autograd.grad(values, leaves, weights, allow_unused=True, create_graph=mode == "second")
    if mode == "twice":
        torch.autograd.backward(values, weights, retain_graph=True, inputs=leaves)
    torch.autograd.backward(values, weights, inputs=None if mode == "reentrant" else leaves)
    return [leaf.grad for leaf in leaves]
