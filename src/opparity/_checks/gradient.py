"""The `gradient` check: first and second derivatives under random cotangents."""

from dataclasses import replace

import torch

from opparity._cases.layouts import overlaps
from opparity._checks.forward import describe_difference
from opparity._checks.outcome import Mismatch
from opparity._checks.proofs import source, value_mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._judge.differences import Differences
from opparity._judge.observation import Observation, Slot
from opparity._judge.precision import inexact, wide

DETACHED = "no gradient"


def gradients(trial: Trial) -> Mismatch | None:
    if trial.case.backward is None or not trial.reference.differentiable:
        return None
    mismatch = _of_order(trial, "gradient")
    if mismatch or trial.case.backward.mode != "second":
        return mismatch
    if any(value is not None for value in trial.got.of_kind("second").values()):
        return _of_order(trial, "second")
    if any(value is not None for value in trial.eager.of_kind("second").values()):
        trial.notes.append("the subject's backward is not differentiable, so second derivatives were not checked")
    return None


def _of_order(trial: Trial, kind: str) -> Mismatch | None:
    values: Observation = {}
    for slot, expected in trial.eager.of_kind(kind).items():
        got = trial.got.seen.get(slot)
        if got is not None and expected is None:
            if mismatch := _unexpected(trial, slot, got):
                return mismatch
        elif expected is not None:
            # No gradient and a gradient of zeros train alike.
            values[slot] = torch.zeros_like(expected) if got is None else got
            if mismatch := describe_difference(trial, Check.GRADIENT, slot, values[slot], expected):
                return mismatch
    mismatch = trial.compare(Check.GRADIENT, values)
    if mismatch is None:
        if all(trial.got.seen.get(slot) is None for slot in values):
            trial.judged.discard(Check.GRADIENT)
        return _by_differences(trial, list(values)) if trial.plain_eager else None
    missing = [slot for slot in values if trial.got.seen.get(slot) is None and mismatch.message.startswith(str(slot))]
    if missing:
        proof = (f'assert {source(missing[0])} is not None, "no gradient arrived"',)
        return replace(
            mismatch, symptom=DETACHED, message=f"{missing[0]} is missing: autograd does not reach it", proof=proof
        )
    return mismatch


def _unexpected(trial: Trial, slot: Slot, got: torch.Tensor) -> Mismatch | None:
    """A second derivative that is zero by construction in one formula can be rounding noise in another."""
    if slot.kind == "second" or trial.reference.way.convert is not None or not (got.cpu().nan_to_num(0) != 0).any():
        return None
    proof = (f'assert {source(slot)} is None or not {source(slot)}.any(), "the reference sends no gradient here"',)
    return Mismatch(Check.GRADIENT, "extra gradient", f"{slot} is not zero, but the reference sends it none", proof)


def _finer_than_a_step(values: torch.Tensor) -> bool:
    """A tiny operand, such as a divisor, can put many jumps within one step in another."""
    return values.is_floating_point() and bool(((values != 0) & (values.double().abs() < 1e-7)).any())


def _by_differences(trial: Trial, slots: list[Slot]) -> Mismatch | None:
    case, judge, op = trial.case, trial.judge, trial.subject.op
    assert case.backward is not None
    # Reentrant checkpointing makes every output ask for a gradient, even one that is declared to have none.
    other_weights = case.backward.mode in ("twice", "reentrant")
    if (op and "finite_differences" in op.limits) or judge.extreme_inputs or other_weights:
        return None
    if any(_finer_than_a_step(values) for values in trial.reference.values.values()):
        return None
    oracle = judge.oracle
    if not oracle.has_derivative or oracle.audit.kinks or (trial.random and oracle.weakness):
        trial.notes.append(
            "finite differences do not apply to some cases, whose gradient was only compared with float64"
        )
        return None
    for slot in slots:
        spec, weighted = case.tensors[slot.name], "output" if slot.kind == "gradient" else "gradient"
        weights = {
            s: w.to(wide(w.dtype)) for s, w in trial.reference.cotangents.fresh("cpu").items() if s.kind == weighted
        }
        shared = spec.storage is not None or overlaps(spec.shape, spec.geometry.strides)
        # In a user's function, a `detach` makes the second derivative differ from the slope of the first.
        # And a gradient at a kink, which is mostly at 0, is a convention that need not have a slope.
        conventional = op is None or any(
            (values == 0).any() for values in trial.reference.values.values() if inexact(values.dtype)
        )
        if shared or (slot.kind == "second" and conventional) or not {slot, *weights} <= oracle.values.keys():
            continue
        # The factors of a matrix have no derivative where its eigenvalues meet, even if their product has.
        if not all(oracle.values[key].isfinite().all() for key in (*weights, *[slot] * oracle.audit.poles)):
            continue
        deviation = Differences(oracle, slot, trial.reference.values[slot.name], weights, case.seed).deviation()
        if deviation is None:
            continue
        got = trial.got.seen[slot].detach().to_dense()[deviation.index].item()
        allowed = deviation.allowed + abs(got - deviation.got) * (got == got)
        if not abs(got - deviation.expected) <= allowed:
            deviation = replace(deviation, got=got, allowed=allowed if allowed == allowed else deviation.allowed)
            return value_mismatch(Check.GRADIENT, slot, deviation, "by finite differences")
    return None
