"""Holds a subject that is lossy on purpose to the user's own limit, in place of the envelope."""

import base64

import torch

from opparity._aten.precision import differs, wide
from opparity._cases.observation import Slot
from opparity._checks.assertions import source
from opparity._checks.outcome import Mismatch, Numbers
from opparity._core.text import percent
from opparity._core.vocabulary import Check

OVER_BUDGET = "over budget"


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm of what is expected. A NaN or an infinity must be matched."""
    if got.dtype == expected.dtype and torch.equal(got, expected):
        return 0.0
    got, expected = (t.detach().to(wide(t.dtype) if t.is_complex() else torch.float64) for t in (got, expected))
    error = (got - expected).where(differs(got, expected), 0).norm()
    return (
        (error / expected.where(expected.isfinite(), 0).norm()).nan_to_num(torch.inf, torch.inf).item()
        if error
        else 0.0
    )


def over_budget(check: Check, slot: Slot, got: torch.Tensor, expected: torch.Tensor, budget: float) -> Mismatch | None:
    if (error := relative_error(got, expected)) <= budget:
        return None
    flat = (torch.view_as_real(expected) if expected.is_complex() else expected).float().flatten()
    value = f"torch.as_tensor({source(slot)}).detach().cpu()"
    proof = (
        f"got = {f'torch.view_as_real({value})' if got.is_complex() else value}.double().flatten()",
        "same = (got == expected) | (got.isnan() & expected.isnan())",
        "error = (got - expected).masked_fill(same, 0).norm() / expected.nan_to_num(0, 0, 0).norm()",
        f'assert error <= {budget!r}, f"the relative error is {{error:.3g}}, and the budget is {budget:g}"',
    )
    message = f"{slot} is off by {percent(error)}, and the budget is {percent(budget)}"
    numbers = (Numbers("expected", base64.b64encode(flat.numpy().tobytes()).decode()),)
    return Mismatch(check, f"{slot.kind} {OVER_BUDGET}", message, proof, slot=slot, numbers=numbers)
