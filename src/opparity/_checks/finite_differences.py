"""Holds PyTorch's own gradient to finite differences, since a wrong formula is wrong in float64 too."""

from typing import TYPE_CHECKING

import torch

from opparity._aten.precision import inexact, wide
from opparity._cases.layouts import overlaps
from opparity._cases.observation import Slot
from opparity._checks.assertions import value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import LiveReference
from opparity._checks.subject import Subject
from opparity._core.vocabulary import Check
from opparity._judge.comparison import Deviation
from opparity._judge.evidence import Slope
from opparity._judge.rules import RULES
from opparity._reference.finite_differences import Differences
from opparity._reference.live import LiveEvidence
from opparity._reference.oracles import Oracle

if TYPE_CHECKING:
    from opparity._checks.trial import Trial

SIDES_WITH_SUBJECT = RULES["wrong-gradient"].text


def against_eager(trial: "Trial", slots: list[Slot]) -> Mismatch | None:
    evidence = trial.evidence
    assert trial.case.backward is not None and isinstance(evidence, LiveEvidence)
    # Reentrant checkpointing makes every output ask for a gradient, even one that is declared to have none.
    other_weights = trial.case.backward.mode in ("twice", "reentrant")
    if by_convention(trial.subject) or evidence.extreme_inputs or other_weights:
        return None
    if any(_finer_than_a_step(values) for values in trial.reference.values.values()):
        return None
    if not _smooth(trial.live, evidence.oracle):
        trial.notes.append(
            "finite differences do not apply to some cases, whose gradient was only compared with float64"
        )
        return None
    for slot in slots:
        if (found := disagreement(trial.subject, trial.live, evidence.oracle, slot)) is None:
            continue
        gradient = trial.got.seen[slot].detach().to_dense()
        got = gradient[found.position].item()
        rounding = abs(got - found.gradient)
        allowed = found.uncertainty + (rounding if rounding == rounding else 0)
        if not abs(got - found.slope) <= allowed:
            typical = evidence.values[slot].abs().nan_to_num(0, 0, 0).median().item()
            small = abs(found.gradient - found.slope) <= 0.01 * max(abs(found.slope), typical)
            deviation = Deviation(found.position, got, found.slope, allowed, 1, tuple(gradient.shape), small)
            return value_mismatch(Check.GRADIENT, slot, deviation, "by finite differences")
    return None


def disagreement(subject: Subject, reference: LiveReference, oracle: Oracle, slot: Slot) -> Slope | None:
    """An element at which the float64 reference's gradient is not the slope of its outputs."""
    case = reference.case
    if case.backward is None or by_convention(subject) or not _smooth(reference, oracle):
        return None
    spec, weighted = case.tensors[slot.name], "output" if slot.kind == "gradient" else "gradient"
    passes = 2 if case.backward.mode == "twice" else 1
    cotangents = reference.cotangents.fresh("cpu")
    weights = {s: w.to(wide(w.dtype)) * passes for s, w in cotangents.items() if s.kind == weighted}
    shared = spec.storage is not None or overlaps(spec.shape, spec.geometry.strides)
    # In a user's function, a `detach` makes the second derivative differ from the slope of the first.
    # And a gradient at a kink, which is mostly at 0, is a convention that need not have a slope.
    conventional = subject.op is None or any((v == 0).any() for v in reference.values.values() if inexact(v.dtype))
    if shared or (slot.kind == "second" and conventional) or not {slot, *weights} <= oracle.values.keys():
        return None
    # The factors of a matrix have no derivative where its eigenvalues meet, even if their product has.
    must_be_finite = [*weights, slot] if oracle.facts(slot).poles else weights
    if not all(oracle.values[key].isfinite().all() for key in must_be_finite):
        return None
    return Differences(oracle, slot, reference.values[slot.name], weights, case.seed).disagreement()


def by_convention(subject: Subject) -> bool:
    """Whether the operator's derivative is defined otherwise than as its slope."""
    return subject.op is not None and "finite_differences" in subject.op.limits


def _smooth(reference: LiveReference, oracle: Oracle) -> bool:
    return oracle.has_derivative and not oracle.kinks and not (reference.random and oracle.weakness)


def _finer_than_a_step(values: torch.Tensor) -> bool:
    """A tiny operand, such as a divisor, can put many jumps within one step in another."""
    return values.is_floating_point() and bool(((size := values.double().abs()) < 1e-7).logical_and(size > 0).any())
