"""Running a call forward and backward, and collecting what it leaves behind."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from opparity import _torch_private as private
from opparity._cases import tree
from opparity._cases.buffers import InputBuffers, Inputs
from opparity._cases.case import Case, Drawn, Tensor
from opparity._cases.given import is_dense
from opparity._cases.layouts import overlaps
from opparity._cases.observation import Observation, Slot, outputs_of
from opparity._checks.calls import Call
from opparity._checks.subject import Subject, state_of

_NOTHING = contextlib.nullcontext()


class BackwardError(Exception):
    """The forward pass worked and the backward pass raised the cause of this."""


class Cotangents:
    """The incoming gradients of one case. The first run settles them, and every later run gets copies."""

    def __init__(self, case: Case, specs: Mapping[Slot, Tensor] | None = None) -> None:
        """With `specs` they are settled already."""
        self._case, self.specs = case, dict(specs or {})
        self._materials = {slot: InputBuffers({"": spec}) for slot, spec in self.specs.items()}

    def settle(self, values: Observation) -> None:
        assert self._case.backward is not None
        values = {slot: v for slot, v in values.items() if isinstance(v, torch.Tensor) and v.requires_grad}
        public = [slot.name for slot in values if slot.kind != "output" or not tree.is_private(slot.name)]
        for slot, value in values.items():
            # The subject need not have an object's private tensors, so they get one only if it has no others.
            owner = slot.name.partition("._")[0] + "."
            if slot not in self.specs and (slot.name in public or not any(name.startswith(owner) for name in public)):
                drawn = Drawn("cotangent", self._case.seed + len(self.specs))
                self.specs[slot] = Tensor(tuple(value.shape), value.dtype, drawn).laid_out(
                    self._case.backward.cotangent
                )
                self._materials[slot] = InputBuffers({"": self.specs[slot]})

    def map(self, case: Case, change: Callable[[Slot, Tensor], Tensor]) -> "Cotangents":
        """For another case. Those that stay as they are share their master copies."""
        specs = {slot: change(slot, spec) for slot, spec in self.specs.items()}
        other = Cotangents(case, {slot: spec for slot, spec in specs.items() if spec is not self.specs[slot]})
        other.specs, other._materials = specs, self._materials | other._materials
        return other

    @property
    def values(self) -> dict[Slot, torch.Tensor]:
        """The master copies, which must not be written to."""
        return {slot: material.values[""] for slot, material in self._materials.items()}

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
    seed: int | None = None
    subject: Subject | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    """The case's name for a tensor of the module, where that is another."""
    damage: str | None = None
    """Where it wrote into a guard zone."""
    result: Any = None
    returned: Observation = field(default_factory=dict)
    """The values themselves, of which `seen` may hold copies."""
    pure: bool = False
    """It calls PyTorch's own operator, which sets no switch and draws from no other library's generator."""

    @functools.cached_property
    def drew(self) -> bool:
        """Whether the forward pass moved the CPU's generator."""
        return self.seed is not None and self.rng_after is not None and private.has_drawn(self.rng_after, self.seed)

    @property
    def arguments(self) -> list[Any]:
        tensors = [self.inputs.tensors[name] for name in self.case.arguments]
        return [*tensors, *self.case.scalars] if self.call.takes_scalars else tensors

    @property
    def leaves(self) -> dict[str, torch.Tensor]:
        return {name: self.inputs.tensors[name] for name, spec in self.case.tensors.items() if spec.requires_grad}

    def of_kind(self, kind: str) -> Observation:
        return {slot: value for slot, value in self.seen.items() if slot.kind == kind}

    def look_up(self, slots: Iterable[Slot]) -> None:
        """Adds those of these outputs that the result offers as properties, or computes on first use."""
        for slot in slots:
            if slot.kind == "output" and slot not in self.seen and "." in slot.name:
                with contextlib.suppress(Exception), self.ambient():
                    self.seen[slot] = tree.follow(self.result, slot.name)

    def after(self, later: "Run") -> "Run":
        """This run as a caller who kept its results would find them after the later one."""
        seen = self.seen | self.returned
        for slot, value in self.returned.items():
            if self.subject and is_dense(value) and self.subject.captured.holds(value):
                # That memory has been restored since, so only the later run's copy shows what it wrote there.
                twin = later.returned.get(slot)
                seen[slot] = (later if is_dense(twin) and value.is_set_to(twin) else self).seen[slot]
        return replace(self, seen=seen)

    def ambient(self) -> contextlib.AbstractContextManager[None]:
        if self.subject is None or (self.pure and not self.subject.flags):
            return _NOTHING
        return self.subject.ambient()


def _state_by_case_name(run: Run) -> dict[str, torch.Tensor]:
    if run.call.owner is None:
        return {}
    return {f"self.{run.names.get(name, name)}": tensor for name, tensor in state_of(run.call.owner).items()}


def renewed(first: Run, case: Case, material: InputBuffers) -> Run:
    """Another call of the same module, which keeps its tensors. They get the values that the case has for them."""
    kept = {key: tensor for key, tensor in _state_by_case_name(first).items() if key in material.specs}
    inputs = material.fresh(first.device, material.specs.keys() - kept.keys() if case.heavy else None)
    for key, tensor in kept.items():
        if not overlaps(tensor.shape, tensor.stride()) and tensor.shape == material.values[key].shape:
            tensor.detach().copy_(material.values[key])
        tensor.grad = None
    inputs = replace(
        inputs, tensors={name: (kept if name in kept else inputs.tensors)[name] for name in material.specs}
    )
    return Run(case, inputs, first.call, first.device, subject=first.subject, names=first.names, pure=first.pure)


@contextlib.contextmanager
def written_to(runs: Sequence[Run]) -> Iterator[None]:
    """Changes what these runs returned for a block, as their caller might. A module's own tensors are spared."""
    undo = []
    for run in runs:
        inputs = [tensor.untyped_storage() for tensor in run.inputs.tensors.values()]
        for slot, value in run.returned.items():
            own = is_dense(value) and all(value.untyped_storage() is not storage for storage in inputs)
            if slot.kind == "output" and own and not (overlaps(value.shape, value.stride()) or value.is_inference()):
                undo.append((value.data, value.detach().clone()))
    for value, _ in undo:
        value.fill_(7)
    try:
        yield
    finally:
        for value, before in undo:
            value.copy_(before)


def execute(
    runs: Sequence[Run],
    forward: Callable[..., Sequence[Any]],
    seed: int,
    settle: Cotangents | None = None,
    copies: bool = False,
) -> None:
    """Fill in `seen` for runs that share one forward function and one backward mode, and undo their side effects.

    Values in memory that is then restored are copied first. With `copies` all are, since a later call may reuse any.
    """
    first = runs[0]
    (_seed_torch if first.pure else seed_everything)(seed, first.device)
    tensors = [tensor for run in runs for tensor in run.arguments]
    # A factory has no tensor to take its device from.
    on_device = _NOTHING if tensors or first.device == "cpu" else torch.device(first.device)
    unwound = private.transforms_unwound() if first.case.transform else _NOTHING
    try:
        with on_device, first.ambient(), unwound:
            results = forward(*tensors)
            _wait_for(first.device)
        first.seed, first.rng_after = seed, torch.default_generator.get_state()
        for run, result in zip(runs, results, strict=True):
            run.result, run.seen = result, outputs_of(result)
            run.look_up(run.cotangents)
        if first.case.backward is not None:
            try:
                _backward(runs, settle)
                _wait_for(first.device)
            except Exception as error:
                raise BackwardError from error
        for run in runs:
            run.returned = dict(run.seen)
            if copies or (run.subject and run.subject.captured):
                _copy_values(run, copies and not run.case.huge)
            state = _state_by_case_name(run)
            for name, tensor in run.inputs.tensors.items():
                run.seen[Slot("input", name)] = state.get(name, tensor)
    finally:
        if first.subject:
            first.subject.restore()


def _wait_for(device: str) -> None:
    """A device may report an error only now, which would otherwise be pinned on a later case."""
    if device != "cpu" and (wait := getattr(getattr(torch, torch.device(device).type, None), "synchronize", None)):
        wait()


def execute_alone(run: Run, seed: int, settle: Cotangents | None = None, copies: bool = False) -> Run:
    execute([run], lambda *tensors: [run.call.forward(*tensors)], seed, settle, copies)
    return run


def _copy_values(run: Run, everything: bool) -> None:
    """Copies whole storages, so that strides and aliasing stay. Views of the run's own inputs are left as they are."""
    whole: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    alone = len(run.returned) == 1
    for slot, value in run.returned.items():
        if isinstance(value, np.ndarray):
            run.seen[slot] = value.copy()
        elif is_dense(value) and (everything or (run.subject and run.subject.captured.holds(value))):
            storage = value.untyped_storage()
            if any(storage is tensor.untyped_storage() for tensor in run.inputs.tensors.values()):
                continue
            if value.is_conj() or value.is_neg():
                run.seen[slot] = value.clone()
                continue
            if alone and not value.requires_grad and value.is_contiguous() and storage.nbytes() == value.nbytes:
                run.seen[slot] = value.clone()
                continue
            if (key := (id(storage), value.dtype)) not in whole:
                whole[key] = value.detach().as_strided((storage.nbytes() // value.itemsize,), (1,), 0).clone()
            view = whole[key].as_strided(value.shape, value.stride(), value.storage_offset())
            run.seen[slot] = view.requires_grad_(value.requires_grad)


def seed_everything(seed: int, device: str) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    _seed_torch(seed, device)


def _seed_torch(seed: int, device: str) -> None:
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
        with runs[0].ambient(), _outside_autocast(runs[0]):
            gradients = _gradients(pairs, [leaf for _, _, leaf in slots], mode if kind == "gradient" else "plain")
        for (run, slot, _), gradient in zip(slots, gradients, strict=True):
            run.seen[slot] = gradient


def _outside_autocast(run: Run) -> contextlib.AbstractContextManager[Any]:
    """PyTorch's manual puts the backward pass there, even if the check itself is called under autocast."""
    if run.case.transform and run.case.transform.kind == "autocast":
        return torch.autocast(torch.device(run.device).type, enabled=False)
    return contextlib.nullcontext()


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
