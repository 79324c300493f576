"""The reference in float64: by replaying its tape, or as a black box when it has none."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch

from opparity._aten.precision import AllowedPrecision, accumulator, inexact, unit, wide
from opparity._cases.case import leaves, substitute
from opparity._cases.observation import Experiment, Observation, Slot, as_tensor
from opparity._core.errors import summary
from opparity._reference.doubts import Audit
from opparity._reference.invoking import Arguments
from opparity._reference.memory import Diverged
from opparity._reference.noise import Noise, Perturbation, limit
from opparity._reference.replay import Replay
from opparity._reference.tape import Node, Recorder, Ref, Unrecordable, refuse_escapes

Values = dict[Slot, torch.Tensor]


class Oracle(Protocol):
    values: Values
    weakness: str | None
    """Why this oracle is milder than the full one."""
    accumulates: bool
    """Whether the order of its steps may decide between NaN and infinity."""
    normalises: bool
    """Whether it takes running means or factorises, which honestly turns an infinity into NaN."""
    rounds: bool
    """Whether jitter can move it at all."""
    reads_numbers: bool
    """Whether it computes in Python on floats from tensors. A graph does that arithmetic in the tensors' precision."""
    has_derivative: bool
    """Whether `nudged` is accurate enough to difference, and its derivative is meant to be the gradient."""

    @property
    def audit(self) -> Audit: ...

    def rerun(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        """At least these values. Raises `Diverged` when the perturbation changes the course of the run."""

    @property
    def unrecorded(self) -> Values:
        """The values of a plain float64 run, where that can be had and is sure to stay in float64."""

    def nudged(self, name: str, step: torch.Tensor, slots: Sequence[Slot]) -> Values:
        """Some of the values, with `step` added to one input."""


def oracle_for(experiment: Experiment, grants: AllowedPrecision) -> Oracle:
    try:
        return TapeOracle(experiment, grants)
    except Unrecordable as error:
        reason = str(error)
    except Exception as error:
        reason = f"cannot be replayed operator by operator ({summary(error.__cause__ or error, 80)})"
    return BlackBoxOracle(experiment, grants, reason)


class TapeOracle:
    def __init__(self, experiment: Experiment, grants: AllowedPrecision) -> None:
        staged = experiment()
        recorder = Recorder(staged.pure_torch)
        if not staged.pure_torch:
            refuse_escapes(experiment().run)
        self._inputs = {name: recorder.ref(tensor) for name, tensor in staged.tensors.items()}
        with engines_off():
            seen = recorder.record(staged.run)
        self._tape, self._grants = recorder.tape, grants
        self._plain = experiment if staged.pure_torch else None
        tensors = {slot: value for slot, value in seen.items() if isinstance(value, torch.Tensor)}
        self._refs = dict(zip(tensors, recorder.finish(list(tensors.values())), strict=True))
        self._numbers = self._python_numbers(seen)
        exact = Replay(self._tape, Perturbation(), grants)
        self.values = self._run(exact, Perturbation(), list(self._refs))
        self.weakness = "has an operator with no float64 kernel" if exact.narrowed else None
        self.accumulates = any(node.semantics.fused for node in self._tape.nodes)
        self.normalises = any(
            n.semantics.dense or re.search("var|std|norm", n.semantics.name) for n in self._tape.nodes
        )
        self.rounds = bool(self._numbers) or not all(
            node.semantics.exact and not node.semantics.unordered and node.drawn is None for node in self._tape.nodes
        )
        self.reads_numbers = bool(self._tape.items)
        self.has_derivative = not (exact.narrowed or self._tape.hides_derivative)

    @cached_property
    def audit(self) -> Audit:
        audit = Audit({slot: ref for slot, ref in self._refs.items() if slot.kind in ("output", "input")})
        Replay(self._tape, Perturbation(), self._grants).run(list(self._refs.values()), audit)
        return audit

    @cached_property
    def unrecorded(self) -> Values:
        try:
            box = BlackBoxOracle(self._plain, self._grants, "") if self._plain else None
        except Diverged:
            return {}
        return box.values if box and box.has_derivative else {}

    def rerun(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        return self._run(Replay(self._tape, style, self._grants), style, [s for s in slots if s in self._refs])

    def nudged(self, name: str, step: torch.Tensor, slots: Sequence[Slot]) -> Values:
        replay = Replay(self._tape, Perturbation(), self._grants)
        replay.memory.write(self._inputs[name], replay.memory.read(self._inputs[name]) + step)

        def hold_constants(node: Node, arguments: Arguments) -> Arguments:
            pairs = iter(zip(leaves(node.arguments, Ref), self._constants.get(id(node), ()), strict=False))
            held = [constant if ref.constant and inexact(ref.dtype) else None for ref, constant in pairs]
            return substitute(arguments, torch.Tensor, lambda tensor: _first(held.pop(0) if held else None, tensor))

        return dict(zip(slots, replay.run([self._refs[slot] for slot in slots], hold_constants), strict=True))

    @cached_property
    def _constants(self) -> dict[int, list[torch.Tensor | None]]:
        """The arguments that `detach` or `no_grad` hid from autograd, as they were."""
        found: dict[int, list[torch.Tensor | None]] = {}

        def keep(node: Node, arguments: Arguments) -> Arguments:
            if not node.backward:
                pairs = zip(leaves(node.arguments, Ref), leaves(arguments, torch.Tensor), strict=True)
                found[id(node)] = [tensor.clone() if ref.constant else None for ref, tensor in pairs]
            return arguments

        Replay(self._tape, Perturbation(), self._grants).run(list(self._refs.values()), keep)
        return found

    def _python_numbers(self, seen: Observation) -> Values:
        """A float from `.item()` is traced to its tensor. Any other is kept as it is."""
        numbers = {}
        for slot, value in seen.items():
            if isinstance(value, float) and value in self._tape.items:
                self._refs[slot] = self._tape.items[value]._replace(shape=(), strides=())
            elif slot not in self._refs and (tensor := as_tensor(value)) is not None:
                numbers[slot] = tensor.to(wide(tensor.dtype))
        return numbers

    def _run(self, replay: Replay, style: Perturbation, slots: Sequence[Slot]) -> Values:
        values = dict(zip(slots, replay.run([self._refs[slot] for slot in slots]), strict=True))
        if self._numbers:
            read = [unit(ref.dtype) for ref in self._tape.items.values()]
            depth = max((node.semantics.depth for node in self._tape.nodes), default=1)
            amount = max(read, default=0) * 2 + bool(read) * unit(torch.float32) * math.sqrt(depth)
            noise = Noise(style)
            values |= {slot: noise.relative(number, amount) for slot, number in self._numbers.items()}
        return values


class BlackBoxOracle:
    """Jitters only the inputs and outputs, and takes the longest axis for the depth."""

    accumulates = normalises = rounds = True
    reads_numbers = False

    def __init__(self, experiment: Experiment, grants: AllowedPrecision, reason: str) -> None:
        self._experiment, self._grants = experiment, grants
        self.audit = Audit()
        self.unrecorded: Values = {}
        tensors = experiment().tensors.values()
        self._dtype = max((t.dtype for t in tensors if inexact(t.dtype)), key=unit, default=torch.float32)
        self._depth = max((max(tensor.shape, default=1) for tensor in tensors), default=1)
        self._widens = True
        try:
            self.values = self.rerun(Perturbation())
        except Diverged:
            self._widens = False
            self.values = self.rerun(Perturbation())
        self.weakness: str | None = reason if self._widens else f"{reason}, and does not run in float64"
        self.has_derivative = self._widens and self._is_precise

    def rerun(self, style: Perturbation, slots: Sequence[Slot] = ()) -> Values:
        noise = Noise(style)
        granted = max(self._grants.everywhere, self._grants.matmul)
        amount = math.hypot(max(unit(self._dtype), granted), unit(accumulator(self._dtype)) * math.sqrt(self._depth))

        def change(_: str, tensor: torch.Tensor) -> torch.Tensor:
            shaken = noise.relative(tensor.cpu().to(wide(tensor.dtype)), amount)
            return shaken.to(tensor.device, shaken.dtype if self._widens else tensor.dtype)

        values = {slot: noise.relative(value, amount) for slot, value in self._observe(change).items()}
        return {slot: limit(value, self._dtype) for slot, value in values.items()} if style.limited else values

    def nudged(self, name: str, step: torch.Tensor, slots: Sequence[Slot]) -> Values:
        def change(key: str, tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor.to(wide(tensor.dtype)) + step.to(tensor.device) if key == name else tensor.to(wide(tensor.dtype))
            )

        return self._observe(change)

    @property
    def _is_precise(self) -> bool:
        """A reference that casts down inside gives float64 results that float32 can hold."""
        outputs = [value for slot, value in self.values.items() if slot.kind == "output" and value.is_floating_point()]
        return all((value.float() != value).any() for value in outputs)

    def _observe(self, change: Any) -> Values:
        try:
            seen = self._experiment(lambda name, tensor: change(name, tensor.detach()).contiguous()).run()
        except Exception as error:
            raise Diverged from error
        tensors = {slot: as_tensor(value) for slot, value in seen.items()}
        return {slot: tensor.to(wide(tensor.dtype)) for slot, tensor in tensors.items() if tensor is not None}


@contextlib.contextmanager
def engines_off() -> Iterator[None]:
    """Without oneDNN and cuDNN, whose fused operators have no float64 kernels."""
    engines: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
    before = [engine.enabled for engine in engines]
    try:
        for engine in engines:
            engine.enabled = False
        yield
    finally:
        for engine, enabled in zip(engines, before, strict=True):
            engine.enabled = enabled


def _first(preferred: torch.Tensor | None, otherwise: torch.Tensor) -> torch.Tensor:
    return otherwise if preferred is None else preferred
