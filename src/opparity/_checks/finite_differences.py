"""Holds PyTorch's own gradient to finite differences, since a wrong formula is wrong in float64 too."""

from dataclasses import replace

import torch

from opparity._aten.precision import inexact, wide
from opparity._cases.layouts import overlaps
from opparity._cases.observation import Observation, Slot
from opparity._checks.assertions import value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._judge.comparison import Deviation
from opparity._reference.finite_differences import Differences

SIDES_WITH_SUBJECT = "PyTorch's own gradient is wrong here, and finite differences side with the subject"


def against_eager(trial: Trial, slots: list[Slot]) -> Mismatch | None:
    assert trial.case.backward is not None
    # Reentrant checkpointing makes every output ask for a gradient, even one that is declared to have none.
    other_weights = trial.case.backward.mode in ("twice", "reentrant")
    if _by_convention(trial) or trial.judge.extreme_inputs or other_weights:
        return None
    if any(_finer_than_a_step(values) for values in trial.reference.values.values()):
        return None
    if not _smooth(trial):
        trial.notes.append(
            "finite differences do not apply to some cases, whose gradient was only compared with float64"
        )
        return None
    for slot in slots:
        if (deviation := _reference_error(trial, slot)) is None:
            continue
        got = trial.got.seen[slot].detach().to_dense()[deviation.index].item()
        allowed = deviation.allowed + abs(got - deviation.got) * (got == got)
        if not abs(got - deviation.expected) <= allowed:
            deviation = replace(deviation, got=got, allowed=allowed if allowed == allowed else deviation.allowed)
            return value_mismatch(Check.GRADIENT, slot, deviation, "by finite differences")
    return None


def for_subject(trial: Trial, gradients: Observation) -> set[Slot]:
    """The gradients in which PyTorch's operator leaves the slope and the subject stays close to it.

    A user's own reference is not doubted: it may be meant not to be the derivative.
    """
    in_doubt = trial.subject.torch_reference and trial.live_reference and not trial.plain_eager
    if not in_doubt or _by_convention(trial) or not _smooth(trial):
        return set()
    return {slot for slot, got in gradients.items() if _closer(got, _reference_error(trial, slot))}


def _closer(gradient: torch.Tensor, error: Deviation | None) -> bool:
    if error is None:
        return False
    distance = abs(gradient.detach().cpu().to_dense()[error.index].item() - error.expected)
    gap = abs(error.got - error.expected)
    # A tenth of a finite gap leaves room for a subject that rounds to half precision.
    return distance <= error.allowed + (gap if gap < float("inf") else abs(error.expected)) / 10


def _by_convention(trial: Trial) -> bool:
    return trial.subject.op is not None and "finite_differences" in trial.subject.op.limits


def _smooth(trial: Trial) -> bool:
    oracle = trial.judge.oracle
    return oracle.has_derivative and not oracle.audit.kinks and not (trial.random and oracle.weakness)


def _finer_than_a_step(values: torch.Tensor) -> bool:
    """A tiny operand, such as a divisor, can put many jumps within one step in another."""
    return values.is_floating_point() and bool(((values != 0) & (values.double().abs() < 1e-7)).any())


def _reference_error(trial: Trial, slot: Slot) -> Deviation | None:
    """An element at which the float64 reference's gradient is not the slope of its outputs."""
    case, oracle = trial.case, trial.judge.oracle
    assert case.backward is not None
    spec, weighted = case.tensors[slot.name], "output" if slot.kind == "gradient" else "gradient"
    passes = 2 if case.backward.mode == "twice" else 1
    cotangents = trial.reference.cotangents.fresh("cpu")
    weights = {s: w.to(wide(w.dtype)) * passes for s, w in cotangents.items() if s.kind == weighted}
    shared = spec.storage is not None or overlaps(spec.shape, spec.geometry.strides)
    # In a user's function, a `detach` makes the second derivative differ from the slope of the first.
    # And a gradient at a kink, which is mostly at 0, is a convention that need not have a slope.
    conventional = trial.subject.op is None or any(
        (values == 0).any() for values in trial.reference.values.values() if inexact(values.dtype)
    )
    if shared or (slot.kind == "second" and conventional) or not {slot, *weights} <= oracle.values.keys():
        return None
    # The factors of a matrix have no derivative where its eigenvalues meet, even if their product has.
    if not all(oracle.values[key].isfinite().all() for key in (*weights, *[slot] * oracle.audit.poles)):
        return None
    return Differences(oracle, slot, trial.reference.values[slot.name], weights, case.seed).deviation()
