"""The `gradient` check: first and second derivatives under random cotangents."""

from dataclasses import replace

import torch

from opparity._aten.precision import wide
from opparity._cases.observation import Observation, Slot
from opparity._checks import conventions, finite_differences
from opparity._checks.assertions import source
from opparity._checks.errors import NoGradientAtAll
from opparity._checks.forward import describe_difference, note_subject
from opparity._checks.outcome import Mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check

DETACHED = "no gradient"


def gradients(trial: Trial) -> Mismatch | None:
    if trial.case.backward is None or not trial.reference.differentiable:
        return None
    if conventions.OTHER_PROMOTION in trial.doubts.values():
        return None
    note_subject(trial)
    if trial.subject.op is None and trial.subject.captured.has_weights:
        trial.notes.append("gradients of weights that a function closes over are not checked; pass the module itself")
    weighted = (slot for slot in trial.got.cotangents if slot.kind == "output")
    if lacking := [slot for slot in weighted if slot not in trial.got.seen]:
        trial.notes.append(f"the subject has no {lacking[0]}, so gradients were not compared")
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
    missing = [slot for slot in values if trial.got.seen.get(slot) is None]
    mismatch = trial.compare(Check.GRADIENT, values)
    if mismatch is None:
        if len(missing) == len(values):
            trial.judged.discard(Check.GRADIENT)
        arrived = [slot for slot in values if slot not in missing]
        return (
            finite_differences.against_eager(trial, arrived) if trial.plain_eager and not trial.case.transform else None
        )
    if mismatch.slot is None or mismatch.slot not in missing:
        return mismatch
    message = f"{mismatch.slot} is missing: autograd does not reach it"
    proof = (f'assert {source(mismatch.slot)} is not None, "no gradient arrived"',)
    mismatch = replace(mismatch, symptom=DETACHED, message=message, proof=proof)
    flows = any(value is not None for value in trial.got.of_kind("gradient").values())
    return mismatch if flows else NoGradientAtAll(**vars(mismatch))


def _unexpected(trial: Trial, slot: Slot, got: torch.Tensor) -> Mismatch | None:
    """A second derivative that is zero by construction in one formula can be rounding noise in another."""
    if (
        slot.kind == "second"
        or trial.reference.convention.convert is not None
        or not (got.cpu().to(wide(got.dtype)).nan_to_num(0) != 0).any()
    ):
        return None
    proof = (f'assert {source(slot)} is None or not {source(slot)}.any(), "the reference sends no gradient here"',)
    return Mismatch(Check.GRADIENT, "extra gradient", f"{slot} is not zero, but the reference sends it none", proof)
