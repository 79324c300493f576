"""One case after both sides have run: what every check reads, and where it records its verdict."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import torch

from opparity._aten.precision import AllowedPrecision, inexact, step_unit
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, dtype_name
from opparity._cases.observation import Observation, Slot, as_tensor, identical
from opparity._checks import finite_differences, windows
from opparity._checks.assertions import value_mismatch
from opparity._checks.budget import over_budget
from opparity._checks.cuts import Cut, Probes
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, LiveReference
from opparity._checks.runs import Cotangents, Run
from opparity._checks.subject import Subject
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._judge.evidence import Evidence, Slope
from opparity._judge.judge import Verdict, judge
from opparity._judge.rules import RULES
from opparity._reference.live import LiveEvidence
from opparity._targets.base import Target

_OTHER_DRAWS = "the subject draws other random numbers than the reference"
_SWAMPED = "rounding error is as large as the result"


class Reference(Protocol):
    """What the reference made of one case, whether it has just run or a golden holds it."""

    case: Case
    convention: CallConvention
    material: InputBuffers
    """The subject's inputs."""
    cotangents: Cotangents

    @property
    def eager(self) -> Run: ...

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """The reference's own inputs, which differ from the subject's in a module's state."""

    @property
    def differentiable(self) -> bool: ...

    @property
    def random(self) -> bool: ...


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
    evidence_of: Callable[["Trial"], Evidence]
    judged: set[Check] = field(default_factory=set, init=False)
    doubts: dict[Check, str] = field(default_factory=dict, init=False)
    """Why a check has no verdict."""
    difference: Mismatch | None = field(default=None, init=False)
    """The first in a result that PyTorch leaves open."""
    notes: list[str] = field(default_factory=list, init=False)
    resolution: tuple[str, float] | None = field(default=None, init=False)
    leaning: list[Slot] = field(default_factory=list, init=False)
    """The outputs whose few elements passed, but are off by more than a bias may be."""
    elements: int = field(default=0, init=False)
    """How many have been compared."""
    _window: windows.Latest = field(default_factory=dict, init=False)
    _probes: Probes = field(default_factory=dict, init=False)

    @property
    def case(self) -> Case:
        return self.reference.case

    @property
    def eager(self) -> Run:
        return self.reference.eager

    @property
    def random(self) -> bool:
        return self.reference.random

    @property
    def live(self) -> LiveReference:
        """For the checks that call the reference again, which a replay leaves out."""
        assert isinstance(self.reference, LiveReference)
        return self.reference

    @cached_property
    def evidence(self) -> Evidence:
        return self.evidence_of(self)

    def on_other_values(self, reference: LiveReference, got: Run) -> "Trial":
        return replace(self, reference=reference, got=got, evidence_of=live_evidence)

    def verdict(self, slot: Slot, value: torch.Tensor, opinion: torch.Tensor | None = None) -> Verdict:
        """The judge's verdict on one value, which is not recorded."""
        eager = None if self.plain_eager else as_tensor(self.eager.seen.get(slot))
        measure = self.case.measure and opinion is None
        if eager is not None and not (measure and slot.kind == "output") and identical(value, eager):
            # How most cases end, without the cost of any evidence.
            return Verdict(judged=value.numel())
        verdict = self._judged(slot, value, eager, measure, opinion)
        if self.settings.oracle_device and (verdict.deviation or verdict.doubt or verdict.difference):
            # The CPU is the arbiter.
            self.settings = replace(self.settings, oracle_device=None)
            vars(self).pop("evidence", None)
            self._window.clear()
            return self._judged(slot, value, eager, measure, opinion)
        return verdict

    def _judged(
        self, slot: Slot, value: torch.Tensor, eager: torch.Tensor | None, measure: bool, opinion: torch.Tensor | None
    ) -> Verdict:
        if eager is not None and opinion is None and (verdict := self._through_windows(slot, value, eager, measure)):
            return verdict
        return judge(slot, value, eager, self.evidence, self.settings, measure, opinion)

    def _through_windows(self, slot: Slot, value: torch.Tensor, eager: torch.Tensor, measure: bool) -> Verdict | None:
        """For a large value whose parts the reference can work out apart."""
        reference, settings = self.reference, self.settings
        large = value.numel() > windows.FEWEST_ELEMENTS or (self.case.large and value.numel() > 1)
        plain = value.shape == eager.shape and not (value.is_complex() or self.random or self.case.form == "out")
        if not (large and plain and isinstance(reference, LiveReference) and settings.rtol is settings.atol is None):
            return None
        if not (cut := Cut(self.subject, reference, slot, eager, self._probes)):
            return None

        def evidence_of(part: LiveReference) -> Evidence:
            return evidence_from(self.subject, part, self.grants, self.got, False, settings.oracle_device)

        return windows.Windows(slot, value, eager, cut, evidence_of, settings, self._window).verdict(measure)

    def compare(self, check: Check, values: Observation) -> Mismatch | None:
        """Judge the subject's values, whose shapes and dtypes are right, and record the verdict under `check`."""
        if self.settings.budget is not None and not (self.plain_eager or self._draws_differ):
            return self._within_budget(check, values, self.settings.budget)
        unjudged: dict[str, int] = defaultdict(int)
        doubts, judged = [], 0
        for slot, value in values.items():
            tensor = as_tensor(value)
            assert tensor is not None
            self.elements += tensor.numel()
            other_draws = self._draws_differ
            if other_draws and not _roughly_equal(tensor, as_tensor(self.eager.seen.get(slot))):
                doubts.append(_OTHER_DRAWS)
                continue
            verdict = self.verdict(slot, tensor)
            if verdict.deviation and not other_draws:
                return value_mismatch(check, slot, verdict.deviation)
            if verdict.deviation or verdict.doubt:
                doubts.append(RULES[verdict.doubt].text if verdict.doubt else _OTHER_DRAWS)
            reason = RULES[verdict.difference[0]].text if verdict.difference else _SWAMPED
            judged += verdict.judged
            unjudged[reason] += verdict.unjudged
            self._record(check, slot, tensor, verdict, reason)
        # A value that is pure noise, such as the gradient of a bias before a norm, does not void larger neighbours.
        if sum(unjudged.values()) > judged:
            doubts.append(max(unjudged, key=unjudged.__getitem__))
        if doubts:
            self.doubts[check] = doubts[0]
        else:
            self.judged.add(check)
        return None

    def _within_budget(self, check: Check, values: Observation, budget: float) -> Mismatch | None:
        for slot, value in values.items():
            got, expected = as_tensor(value), as_tensor(self.eager.seen[slot])
            assert got is not None and expected is not None
            self.elements += got.numel()
            if mismatch := over_budget(check, slot, got, expected, budget):
                return mismatch
        self.judged.add(check)
        return None

    def _record(self, check: Check, slot: Slot, tensor: torch.Tensor, verdict: Verdict, reason: str) -> None:
        if verdict.leans and slot.kind == "output":
            self.leaning.append(slot)
        if verdict.note:
            self.notes.append(verdict.note)
        if verdict.unjudged > verdict.judged and slot.kind == "output" and self.case.given and not verdict.doubt:
            self.notes.append(f"most of {slot} was not judged: {reason}")
        if verdict.difference and not (self.difference or self.plain_eager):
            rule, deviation = verdict.difference
            found = value_mismatch(check, slot, deviation)
            self.difference = replace(found, symptom=f"open: {rule}", message=f"{found.message}; {reason}")
        if verdict.resolution is not None and self.case.measure and slot.kind == "output":
            nominal = tensor.dtype if isinstance(self.got.seen[slot], torch.Tensor) else self.case.dtype
            self.resolution = self.resolution or (dtype_name(nominal), verdict.resolution)

    @property
    def _draws_differ(self) -> bool:
        if not self.random or self.plain_eager:
            return False
        comparable = self.target.shares_random_draws and self.subject.own_reference and self.got.device == "cpu"
        same_count = self.got.rng_after is not None and torch.equal(self.got.rng_after, self.eager.rng_after)  # type: ignore[arg-type]
        return not (comparable and same_count and all(t.layout == "contiguous" for t in self.case.tensors.values()))


def live_evidence(trial: Trial) -> LiveEvidence:
    device = trial.settings.oracle_device
    return evidence_from(trial.subject, trial.live, trial.grants, trial.got, trial.plain_eager, device)


def evidence_from(
    subject: Subject,
    reference: LiveReference,
    grants: AllowedPrecision,
    got: Run,
    on_trial: bool,
    device: str | None = None,
) -> LiveEvidence:
    """`got` is the subject's run, whose dtypes say how far it may round. `on_trial` says that it is eager's own."""
    if subject.user_reference or reference.convention.convert is not None:
        # Such a reference may widen its inputs, and the subject need not follow it there.
        inputs = _coarsest(tensor.dtype for tensor in reference.case.tensors.values())
        outputs = _coarsest(v.dtype for v in got.of_kind("output").values() if isinstance(v, torch.Tensor))
        grants = replace(grants, working=min(inputs, outputs) if inputs and outputs else inputs or outputs)
    owner = reference.eager.call.owner if grants.rnn > grants.matmul else None
    if owner is not None and any(isinstance(part, torch.nn.RNNBase) for part in owner.modules()):
        # The tape sees a recurrent layer only as its matrix products.
        grants = replace(grants, matmul=grants.rnn)

    def slope(slot: Slot) -> Slope | None:
        return finite_differences.disagreement(subject, reference, evidence.oracle, slot)

    parts = reference.experiment, reference.eager.seen, reference.values, grants, reference.case.seed
    evidence = LiveEvidence(*parts, on_trial, slope if subject.torch_reference else None, device)
    return evidence


def _roughly_equal(got: torch.Tensor, eager: torch.Tensor | None) -> bool:
    """Spares the envelope where the two sides plainly saw other random numbers."""
    if eager is None or got.shape != eager.shape:
        return False
    return torch.allclose(got.to(torch.complex128), eager.to(torch.complex128), rtol=0.05, atol=0.01, equal_nan=True)


def _coarsest(dtypes: Iterable[torch.dtype]) -> float:
    return max((step_unit(dtype) for dtype in dtypes if inexact(dtype)), default=0)
