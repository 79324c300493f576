"""One case after both sides have run: what every check reads, and where it records its verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import torch

from opparity._aten.precision import AllowedPrecision, inexact, unit
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, dtype_name
from opparity._cases.observation import Observation, Slot, as_tensor, identical
from opparity._checks.assertions import value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import Reference
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._judge.comparison import Deviation
from opparity._judge.judge import SWAMPED, Judge
from opparity._targets.base import Target

_OTHER_DRAWS = "the subject draws other random numbers than the reference"
_EAGER_BY_LUCK = "eager is wrong at the same element when it is run again, so the subject may only share its fault"
_EAGER_RERUNS = 4


@dataclass
class Trial:
    subject: Subject
    reference: Reference
    got: Run
    again: Callable[[int, InputBuffers | None], Run]
    """Runs the subject on the target once more, with a seed and perhaps with other values of the same signature."""
    target: Target
    settings: Settings
    grants: AllowedPrecision
    plain_eager: bool
    """The subject is eager itself, so agreeing with eager proves nothing."""
    judged: set[Check] = field(default_factory=set)
    doubts: dict[Check, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    resolution: tuple[str, float] | None = None
    live_reference: ClassVar[bool] = True
    """The reference can be run on other values, which a stored one cannot."""

    @property
    def case(self) -> Case:
        return self.reference.case

    @property
    def eager(self) -> Run:
        return self.reference.eager

    @property
    def random(self) -> bool:
        return self.reference.random

    @cached_property
    def judge(self) -> Judge:
        eager = None if self.plain_eager else self.eager.seen
        grants = replace(self.grants, everywhere=max(self.grants.everywhere, self._working_unit))
        owner = self.eager.call.owner if grants.rnn > grants.matmul else None
        if owner is not None and any(isinstance(part, torch.nn.RNNBase) for part in owner.modules()):
            # The tape sees a recurrent layer only as its matrix products.
            grants = replace(grants, matmul=grants.rnn)
        return Judge(self.reference.experiment, eager, self.reference.values, self.settings, grants, self.case.seed)

    def compare(self, check: Check, values: Observation) -> Mismatch | None:
        """Judge the subject's values, whose shapes and dtypes are right, and record the verdict under `check`."""
        doubts, judged = [], False
        for slot, value in values.items():
            tensor = as_tensor(value)
            assert tensor is not None
            if self._equals_eager(slot, tensor):
                judged |= tensor.numel() > 0
                continue
            if self._draws_differ and not _roughly_equal(tensor, as_tensor(self.eager.seen.get(slot))):
                doubts.append(_OTHER_DRAWS)
                continue
            verdict = self.judge.compare(slot, tensor, self.case.measure and slot.kind == "output")
            if verdict.deviation is not None and self._draws_differ:
                doubts.append(_OTHER_DRAWS)
            elif verdict.deviation is not None and self._eager_was_lucky(slot, verdict.deviation):
                doubts.append(_EAGER_BY_LUCK)
            elif verdict.deviation is not None:
                return value_mismatch(check, slot, verdict.deviation)
            elif verdict.doubt:
                doubts.append(verdict.doubt)
            else:
                judged |= tensor.numel() > 0
            self.notes += [verdict.note] if verdict.note else []
            if verdict.resolution is not None and self.case.measure and slot.kind == "output":
                self.resolution = self.resolution or (dtype_name(self._nominal(slot, tensor)), verdict.resolution)
        # A value that is pure noise, such as the gradient of a bias before a norm, does not void its neighbours.
        doubts = [doubt for doubt in doubts if doubt != SWAMPED or not judged]
        if doubts:
            self.doubts[check] = doubts[0]
        else:
            self.judged.add(check)
        return None

    def _equals_eager(self, slot: Slot, tensor: torch.Tensor) -> bool:
        """How most cases end, without the cost of a judge."""
        eager = None if self.plain_eager or self.case.measure else as_tensor(self.eager.seen.get(slot))
        return eager is not None and identical(tensor, eager)

    def _eager_was_lucky(self, slot: Slot, deviation: Deviation) -> bool:
        """A kernel of PyTorch's that reads stale memory can be right in the one run that the subject is held to."""
        first = as_tensor(self.eager.seen.get(slot))
        if first is None or self.plain_eager or not (self.live_reference and self.subject.torch_reference):
            return False
        # All are kept, so that each run is handed other memory.
        reruns = [as_tensor(self.reference.run(self.case.seed).seen.get(slot)) for _ in range(_EAGER_RERUNS)]
        elements = (value[deviation.index] for value in reruns if value is not None and value.shape == first.shape)
        return any(
            not identical(element, first[deviation.index])
            and not abs(element.item() - deviation.expected) <= deviation.allowed
            for element in elements
        )

    def _nominal(self, slot: Slot, tensor: torch.Tensor) -> torch.dtype | None:
        return tensor.dtype if isinstance(self.got.seen[slot], torch.Tensor) else self.case.dtype

    @property
    def _draws_differ(self) -> bool:
        if not self.random or self.plain_eager:
            return False
        comparable = self.target.shares_random_draws and self.subject.own_reference and self.got.device == "cpu"
        same_count = self.got.rng_after is not None and torch.equal(self.got.rng_after, self.eager.rng_after)  # type: ignore[arg-type]
        return not (comparable and same_count and all(t.layout == "contiguous" for t in self.case.tensors.values()))

    @property
    def _working_unit(self) -> float:
        """A user's reference may widen its inputs, and the subject need not follow it there."""
        if not self.subject.user_reference and self.reference.convention.convert is None:
            return 0
        inputs = _coarsest(tensor.dtype for tensor in self.case.tensors.values())
        outputs = _coarsest(v.dtype for v in self.got.of_kind("output").values() if isinstance(v, torch.Tensor))
        return min(inputs, outputs) if inputs and outputs else inputs or outputs


def _roughly_equal(got: torch.Tensor, eager: torch.Tensor | None) -> bool:
    """Spares the envelope where the two sides plainly saw other random numbers."""
    if eager is None or got.shape != eager.shape:
        return False
    return torch.allclose(got.to(torch.complex128), eager.to(torch.complex128), rtol=0.05, atol=0.01, equal_nan=True)


def _coarsest(dtypes: Iterable[torch.dtype]) -> float:
    return max((unit(dtype) for dtype in dtypes if inexact(dtype)), default=0)
