"""The reference in float64: by replaying its tape, or as a black box when it has none."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any, Protocol

import torch

from opparity._aten.precision import AllowedPrecision, accumulator, differs, inexact, unit, wide
from opparity._aten.undefined import Arguments, Choice, Results
from opparity._cases.case import leaves, substitute
from opparity._cases.observation import Experiment, Observation, Slot, Staged, as_tensor, identical
from opparity._core.errors import out_of_memory, summary
from opparity._judge.evidence import WIDTH, Facts, Values
from opparity._reference import faults, offload, scalars
from opparity._reference.choices import Audit, spreading_nan
from opparity._reference.memory import Diverged
from opparity._reference.noise import Noise, Perturbation, limit
from opparity._reference.replay import Evaluate, Replay, schedule
from opparity._reference.tails import values_and_tails
from opparity._reference.tape import Node, Recorder, Ref, Tape, Unrecordable, refuse_escapes

Edit = tuple[Mapping[str, torch.Tensor], Mapping[Slot, torch.Tensor], float]
"""Masks of inputs and of cotangents, and the value that takes the place of those elements."""
_LONG = 256


class Oracle(Protocol):
    values: Values
    weakness: str | None
    """Why this oracle is milder than the full one."""
    rounds: bool
    """Whether jitter can move it at all."""
    narrow: bool
    """Whether it has steps that may round to less than float32, and can be run with them really rounded."""
    scalar_error: float
    """How far the Python scalars that it derives from others are off in float32."""
    has_derivative: bool
    """Whether `nudged` is accurate enough to difference, and its derivative is meant to be the gradient."""

    @property
    def kinks(self) -> bool: ...

    def facts(self, slot: Slot) -> Facts: ...

    def drifts(self, slot: Slot) -> bool:
        """Whether the value depends on a sum so long that adding its terms in order may drift beyond the jitter."""

    def may_diverge(self, slot: Slot) -> bool:
        """Whether the values behind this one can decide a shape, or make a solver raise."""

    def choices(self, slot: Slot) -> Iterable[tuple[str, Choice]]:
        """By rule, the value in the runs that take another of the choices that PyTorch leaves open."""

    def rerun(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        """At least these values. Raises `Diverged` when the perturbation changes the course of the run."""

    def rerun_of_tail(self, style: Perturbation, slot: Slot) -> torch.Tensor | None:
        """The value when only the last operators are perturbed, if that is much cheaper. Raises `Diverged`."""

    def suspects(self, slot: Slot) -> Iterable[tuple[str, torch.Tensor]]:
        """The value as some common faults would make it, each with its description."""

    def edited(self, slot: Slot, edit: Edit) -> torch.Tensor:
        """The value after the edit. Raises `Diverged`."""

    def nudged(self, name: str, step: torch.Tensor, slots: Sequence[Slot]) -> Values:
        """Some of the values, with `step` added to one input."""


def oracle_for(
    experiment: Experiment, grants: AllowedPrecision, eager: Observation, device: str | None = None
) -> Oracle:
    """`device` may take over some of the work."""
    try:
        return TapeOracle(experiment, grants, eager, device)
    except Unrecordable as error:
        reason = str(error)
    except Exception as error:
        if out_of_memory(error):
            raise
        reason = f"cannot be replayed operator by operator ({summary(error.__cause__ or error, 80)})"
    return BlackBoxOracle(experiment, grants, reason)


class TapeOracle:
    def __init__(
        self, experiment: Experiment, grants: AllowedPrecision, eager: Observation, device: str | None
    ) -> None:
        staged = experiment()
        if not staged.pure_torch:
            refuse_escapes(staged.run)
            # Its copy of the weights goes before the next is made.
            del staged
            staged = experiment()
        staged, recorder = _unexpanded(staged), Recorder(staged.pure_torch)
        self._inputs = {name: recorder.ref(tensor) for name, tensor in staged.tensors.items()}
        self._cotangents = {slot: recorder.ref(tensor) for slot, tensor in staged.cotangents.items()}
        with engines_off():
            seen = recorder.record(staged.run)
            # Some of PyTorch's formulas look for a dispatch mode. The engines may also be what made the difference.
            unrecorded = experiment().run() if _apart(seen, eager, {}) else None
        self._tape, self._grants = recorder.tape, grants
        if device is not None:
            offload.offer(self._tape, device)
        tensors = {slot: value for slot, value in seen.items() if isinstance(value, torch.Tensor)}
        self._refs = dict(zip(tensors, recorder.finish(list(tensors.values())), strict=True))
        self._numbers = self._python_numbers(seen)
        self._narrowed = False
        self.values, self._tails = values_and_tails(self._tape, self._refs, self._first_replay)
        self.values |= self._numbers
        if unrecorded and _apart(seen, unrecorded, {}) and _apart(seen, unrecorded, self._noise_levels()):
            raise Unrecordable("takes another path while it is being recorded")
        self.weakness = "has an operator with no float64 kernel" if self._narrowed else None
        self.rounds = bool(self._numbers) or any(not n.semantics.exact or n.drawn is not None for n in self._tape.nodes)
        stored = (unit(dtype) for dtype, _ in self._tape.storages if inexact(dtype))
        self.narrow = max(*stored, *astuple(grants), 0) > unit(torch.float32)
        self.scalar_error = scalars.error_in_float32(self._tape)
        self.has_derivative = not (self._narrowed or self._tape.hides_derivative)

    def _first_replay(self, tape: Tape, wanted: Sequence[Ref]) -> list[torch.Tensor]:
        replay = Replay(tape, Perturbation(), self._grants, notes_finite=True)
        values = replay.run(wanted)
        self._narrowed |= replay.narrowed
        return values

    def _noise_levels(self) -> dict[Slot, float]:
        """How far rounding may move each value. One that cancels to noise is far from any other run of itself."""
        runs = [self.rerun(Perturbation(seed, gain=1), list(self._refs)) for seed in range(2)]
        real = [slot for slot in self._refs if inexact(self.values[slot].dtype) and self.values[slot].numel()]
        moves = {slot: torch.stack([run[slot] - self.values[slot] for run in runs]) for slot in real}
        return {slot: WIDTH * move.abs().nan_to_num(0, 0, 0).max().item() for slot, move in moves.items()}

    @cached_property
    def _audit(self) -> Audit:
        audit = Audit({slot: ref for slot, ref in self._refs.items() if slot.kind in ("output", "input")})
        self._exactly().run(list(self._refs.values()), audit)
        return audit

    @property
    def kinks(self) -> bool:
        return self._audit.kinks

    def facts(self, slot: Slot) -> Facts:
        meanings = [node.semantics for node in self._behind(slot)]
        return Facts(
            accumulates=any(each.fused for each in meanings),
            normalises=any(each.normalises for each in meanings),
            poles=any(each.poles for each in meanings),
            transforms=any(each.transforms for each in meanings),
            reads_numbers=bool(self._tape.items),
            attends=any(each.attends or "attention" in each.name for each in meanings),
        )

    def drifts(self, slot: Slot) -> bool:
        meanings = (node.semantics for node in self._behind(slot))
        return any(each.depth > _LONG and (each.reduces or each.scattering) for each in meanings)

    def may_diverge(self, slot: Slot) -> bool:
        return any(n.semantics.poles or torch.Tag.dynamic_output_shape in n.op.tags for n in self._behind(slot))

    def choices(self, slot: Slot) -> Iterable[tuple[str, Choice]]:
        if (ref := self._refs.get(slot)) is None:
            return ()
        return self._audit.runs(ref, self._behind(slot), lambda hook: self._exactly().run([ref], hook)[0])

    def suspects(self, slot: Slot) -> Iterator[tuple[str, torch.Tensor]]:
        for text, hook in faults.that_fit(self._behind(slot) if slot in self._refs else []):
            with contextlib.suppress(Diverged):
                yield text, self._exactly().run([self._refs[slot]], hook)[0]

    def edited(self, slot: Slot, edit: Edit) -> torch.Tensor:
        replay, (inputs, cotangents, value) = self._exactly(), edit
        for name in inputs.keys() & self._inputs.keys():
            _fill(replay.memory.read(self._inputs[name]), inputs[name], value)
        for output in cotangents.keys() & self._cotangents.keys():
            _fill(replay.memory.read(self._cotangents[output]), cotangents[output], value)
        return replay.run([self._refs[slot]], spreading_nan if math.isnan(value) else None)[0]

    def _behind(self, slot: Slot) -> list[Node]:
        """The operators that a value depends on. A number from Python may depend on any."""
        return [n for n, _ in schedule(self._tape, [self._refs[slot]])] if slot in self._refs else self._tape.nodes

    def _exactly(self) -> Replay:
        return Replay(self._tape, Perturbation(), self._grants)

    def rerun(self, style: Perturbation, slots: Sequence[Slot]) -> Values:
        slots = [slot for slot in slots if slot in self._refs]
        replayed = Replay(self._tape, style, self._grants).run([self._refs[slot] for slot in slots])
        return dict(zip(slots, replayed, strict=True)) | self._jittered_numbers(style)

    def rerun_of_tail(self, style: Perturbation, slot: Slot) -> torch.Tensor | None:
        tail = self._tails.get(slot)
        return None if tail is None else Replay(tail, style, self._grants).run([self._refs[slot]])[0]

    def nudged(self, name: str, step: torch.Tensor, slots: Sequence[Slot]) -> Values:
        replay = self._exactly()
        replay.memory.write(self._inputs[name], replay.memory.read(self._inputs[name]) + step)

        def hold_constants(node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
            pairs = iter(zip(leaves(node.arguments, Ref), self._constants.get(id(node), ()), strict=False))
            held = [constant if ref.constant and inexact(ref.dtype) else None for ref, constant in pairs]
            return evaluate(
                node, substitute(arguments, torch.Tensor, lambda t: _first(held.pop(0) if held else None, t))
            )

        return dict(zip(slots, replay.run([self._refs[slot] for slot in slots], hold_constants), strict=True))

    @cached_property
    def _constants(self) -> dict[int, list[torch.Tensor | None]]:
        """The arguments that `detach` or `no_grad` hid from autograd, as they were."""
        found: dict[int, list[torch.Tensor | None]] = {}

        def keep(node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
            if not node.backward:
                pairs = zip(leaves(node.arguments, Ref), leaves(arguments, torch.Tensor), strict=True)
                found[id(node)] = [tensor.clone() if ref.constant else None for ref, tensor in pairs]
            return evaluate(node, arguments)

        self._exactly().run(list(self._refs.values()), keep)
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

    def _jittered_numbers(self, style: Perturbation) -> Values:
        if not self._numbers:
            return {}
        read = [unit(ref.dtype) for ref in self._tape.items.values()]
        depth = max((node.semantics.depth for node in self._tape.nodes), default=1)
        amount = max(read, default=0) * 2 + bool(read) * unit(torch.float32) * math.sqrt(depth)
        noise = Noise(style)
        return {slot: noise.relative(number, amount) for slot, number in self._numbers.items()}


class BlackBoxOracle:
    """Jitters only the inputs and outputs, and takes the longest axis for the depth."""

    rounds, kinks, narrow, scalar_error = True, False, False, 0.0

    def __init__(self, experiment: Experiment, grants: AllowedPrecision, reason: str) -> None:
        self._experiment, self._grants = experiment, grants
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

    def facts(self, slot: Slot) -> Facts:
        return Facts()

    def drifts(self, slot: Slot) -> bool:
        return False

    def may_diverge(self, slot: Slot) -> bool:
        return True

    def choices(self, slot: Slot) -> Iterable[tuple[str, Choice]]:
        return ()

    def suspects(self, slot: Slot) -> Iterable[tuple[str, torch.Tensor]]:
        return ()

    def edited(self, slot: Slot, edit: Edit) -> torch.Tensor:
        inputs, _, value = edit

        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(wide(tensor.dtype)) if self._widens else tensor
            return tensor.masked_fill(inputs[name].to(tensor.device), value) if name in inputs else tensor

        if slot not in (values := self._observe(change, edit)):
            raise Diverged
        return values[slot]

    def rerun(self, style: Perturbation, slots: Sequence[Slot] = ()) -> Values:
        noise = Noise(style)
        granted = self._grants.of(unit(self._dtype), "matmul")
        amount = math.hypot(max(unit(self._dtype), granted), unit(accumulator(self._dtype)) * math.sqrt(self._depth))

        def change(_: str, tensor: torch.Tensor) -> torch.Tensor:
            shaken = noise.relative(tensor.cpu().to(wide(tensor.dtype)), amount)
            return shaken.to(tensor.device, shaken.dtype if self._widens else tensor.dtype)

        values = {slot: noise.relative(value, amount) for slot, value in self._observe(change).items()}
        return {slot: limit(value, self._dtype) for slot, value in values.items()} if style.limited else values

    def rerun_of_tail(self, style: Perturbation, slot: Slot) -> torch.Tensor | None:
        return None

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

    def _observe(self, change: Any, edit: Edit = ({}, {}, 0)) -> Values:
        _, cotangents, value = edit
        try:
            staged = _unexpanded(self._experiment(lambda name, tensor: change(name, tensor.detach()).contiguous()))
            for slot in cotangents.keys() & staged.cotangents.keys():
                _fill(staged.cotangents[slot], cotangents[slot], value)
            seen = staged.run()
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


def _apart(first: Observation, second: Observation, noise: Mapping[Slot, float]) -> bool:
    """Whether two runs in working precision differ by far more than another order of the same steps would make them."""
    for slot, value in first.items():
        one, other = as_tensor(value), as_tensor(second.get(slot))
        if one is None or other is None or one.shape != other.shape or identical(one, other):
            continue
        if not inexact(one.dtype):
            return True
        share = math.sqrt(unit(one.dtype))
        one, other = one.to(wide(one.dtype)), other.to(wide(one.dtype))
        allowed = share * other.abs().nan_to_num(0, 0, 0).max() + noise.get(slot, 0)
        if (differs(one, other) & ~((one - other).abs() <= allowed)).any():
            return True
    return False


def _fill(tensor: torch.Tensor, mask: torch.Tensor, value: float) -> None:
    """`masked_fill_` for a tensor that may be expanded."""
    distinct = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    tensor[distinct].masked_fill_(mask[distinct].to(tensor.device), value)


def _unexpanded(staged: Staged) -> Staged:
    """Gives each element of a cotangent memory of its own, so that it can be changed alone."""
    staged.cotangents.update(
        {slot: each.contiguous() for slot, each in staged.cotangents.items() if 0 in each.stride()}
    )
    return staged


def _first(preferred: torch.Tensor | None, otherwise: torch.Tensor) -> torch.Tensor:
    return otherwise if preferred is None else preferred
