"""The `gradient` check: first and second derivatives under random cotangents."""

from dataclasses import replace

import torch

from opparity._cases.observation import Observation, Slot
from opparity._checks import finite_differences
from opparity._checks.assertions import source
from opparity._checks.forward import describe_difference
from opparity._checks.outcome import Mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check

DETACHED = "no gradient"


def gradients(trial: Trial) -> Mismatch | None:
    if trial.case.backward is None or not trial.reference.differentiable:
        return None
    mismatch = _of_order(trial, "gradient")
    if (
        mismatch
        or trial.case.backward.mode != "second"
        or trial.doubts.get(Check.GRADIENT) == finite_differences.SIDES_WITH_SUBJECT
    ):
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
        return finite_differences.against_eager(trial, list(values)) if trial.plain_eager else None
    missing = [slot for slot in values if trial.got.seen.get(slot) is None and mismatch.message.startswith(str(slot))]
    if missing:
        proof = (f'assert {source(missing[0])} is not None, "no gradient arrived"',)
        return replace(
            mismatch, symptom=DETACHED, message=f"{missing[0]} is missing: autograd does not reach it", proof=proof
        )
    return mismatch


def _unexpected(trial: Trial, slot: Slot, got: torch.Tensor) -> Mismatch | None:
    """A second derivative that is zero by construction in one formula can be rounding noise in another."""
    if (
        slot.kind == "second"
        or trial.reference.convention.convert is not None
        or not (got.cpu().nan_to_num(0) != 0).any()
    ):
        return None
    proof = (f'assert {source(slot)} is None or not {source(slot)}.any(), "the reference sends no gradient here"',)
    return Mismatch(Check.GRADIENT, "extra gradient", f"{slot} is not zero, but the reference sends it none", proof)
