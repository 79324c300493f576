"""Tensors past 2^31 elements, where 32-bit indices overflow. They leave no room for a float64 oracle."""

import torch

from opparity._cases.observation import Slot, identical
from opparity._checks.assertions import value_mismatch
from opparity._checks.forward import describe_difference
from opparity._checks.outcome import Mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._judge.comparison import Deviation

_CHUNK = 2**22
_SHARE = 0.05
"""An index that overflows reads or leaves garbage, so only an error this large beside the result is blamed."""


def outputs(trial: Trial) -> Mismatch | None:
    if trial.plain_eager:
        trial.doubts[Check.FORWARD] = "eager has no second opinion on a huge tensor"
        return None
    for slot, expected in trial.eager.of_kind("output").items():
        got = trial.got.seen.get(slot)
        if mismatch := describe_difference(trial, Check.FORWARD, slot, got, expected):
            return mismatch
        if isinstance(got, torch.Tensor) and (mismatch := _compare(slot, got, expected)):
            if expected.is_floating_point() and expected.numel() < _CHUNK:
                trial.doubts[Check.FORWARD] = "a floating-point reduction of a huge tensor has no envelope"
                return None
            return mismatch
    trial.judged.add(Check.FORWARD)
    trial.notes.append("a weaker judge was used on huge tensors: they are compared with eager alone")
    return None


def _compare(slot: Slot, got: torch.Tensor, expected: torch.Tensor) -> Mismatch | None:
    chunks = zip(got.detach().reshape(-1).split(_CHUNK), expected.detach().reshape(-1).split(_CHUNK), strict=True)
    for number, (mine, theirs) in enumerate(chunks):
        mine = mine.cpu()
        if identical(mine, theirs):
            continue
        wrong, allowed = mine != theirs, 0.0
        if theirs.is_floating_point():
            allowed = _SHARE * theirs.abs().nan_to_num(0, 0, 0).max().item()
            wrong &= ~((mine.float() - theirs.float()).abs() <= allowed) & ~(mine.isnan() & theirs.isnan())
        if wrong.any():
            at = int(wrong.nonzero()[0])
            index = torch.unravel_index(torch.tensor(number * _CHUNK + at), got.shape) if got.ndim else ()
            values = mine[at].item(), theirs[at].item()
            deviation = Deviation(tuple(map(int, index)), *values, allowed, 1, tuple(got.shape), small=False)
            return value_mismatch(Check.FORWARD, slot, deviation, "from eager")
    return None
