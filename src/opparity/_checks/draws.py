"""Judges a result of few elements, such as a loss, over more draws of its signature. A bias shows only in many."""

from dataclasses import replace

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.observation import Slot, as_tensor
from opparity._checks import reruns
from opparity._checks.assertions import source, value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import LiveReference
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._judge.judge import judge
from opparity._judge.stacked import StackedEvidence

_FACTORS = tuple(round(0.98 - number / 53, 3) for number in range(24))
"""Each draw has the case's values times one of these. They round differently, and a repro can make them."""


def across(trial: Trial, check: Check) -> Mismatch | None:
    """Only generated cases have other draws. A user's own inputs are judged as they are."""
    if not trial.leaning or trial.subject.op is None or trial.random or not isinstance(trial.reference, LiveReference):
        return None
    slot, case = trial.leaning[0], trial.case
    names = [name for name, spec in case.arguments.items() if reruns.can_scale(spec)]
    if not names or case.backward or case.transform or case.history or trial.evidence.extreme_inputs:
        return None
    try:
        draws = [_draw(trial, dict.fromkeys(names, factor)) for factor in _FACTORS]
        got = torch.stack([_tensor(draw.got.seen[slot]) for draw in draws])
        eager = torch.stack([_tensor(draw.eager.seen[slot]) for draw in draws])
    except Exception:
        # Either side may reject these values, which nobody has vouched for.
        return None
    evidence = StackedEvidence(slot, [draw.evidence for draw in draws])
    if got.shape[1:] != trial.evidence.values[slot].shape or any(slot not in draw.evidence.values for draw in draws):
        return None
    deviation = judge(slot, got, eager, evidence, trial.settings, case.measure).deviation
    if deviation is None:
        return None
    return _with_draws(value_mismatch(check, slot, deviation), trial, slot, names)


def _draw(trial: Trial, factors: dict[str, float]) -> Trial:
    case = reruns.scaled(trial.case, factors)
    run = trial.again(case.seed, InputBuffers.of(case))
    # A compiled graph may hand out the same memory again.
    run.seen |= {slot: value.clone() for slot, value in run.of_kind("output").items() if torch.is_tensor(value)}
    return trial.on_other_values(LiveReference(trial.subject, case, trial.reference.convention), run)


def _tensor(value: object) -> torch.Tensor:
    tensor = as_tensor(value)
    assert tensor is not None
    return tensor


def _with_draws(mismatch: Mismatch, trial: Trial, slot: Slot, names: list[str]) -> Mismatch:
    calls = reruns.call_source(trial, [slot], dict.fromkeys(names, "factor"), "draw", "factor")
    stack = f"draws = torch.stack([draw(factor)[0].clone() for factor in {_FACTORS}])"
    first, *rest = mismatch.proof
    return replace(
        mismatch,
        message=f"{mismatch.message} ({len(_FACTORS)} draws of this call, scaled)",
        proof=(*calls, stack, first.replace(source(slot), "draws", 1), *rest),
        setup=reruns.SETUP,
        index=mismatch.index[1:],
        shape=mismatch.shape and mismatch.shape[1:],
        values=None,
    )
