"""Where a target differs from PyTorch on purpose. It says so once, and such a difference is no finding."""

from collections.abc import Callable

import torch

from opparity._aten.precision import inexact, unit
from opparity._cases.case import Case, Tensor
from opparity._cases.observation import Observation
from opparity._cases.values import values_of, with_values
from opparity._checks.outcome import Mismatch, Outcome
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Convention, Status
from opparity._targets.base import Target

_MEANINGS = {
    Convention.INDEX_DTYPE: "indices may have another integer dtype",
    Convention.INTEGER_PROMOTION: "integers, and operands of different dtypes, promote by its own rules",
    Convention.FLUSHED_SUBNORMALS: "subnormal inputs count as zero",
    Convention.GRADIENTS_AT_TIES: "the gradient at a tie or a kink is its own choice",
    Convention.HALF_RUNNING_SUMS: "running sums and products in half precision have no wider accumulator",
    Convention.INFERENCE_ONLY: "it has no gradients",
}
OTHER_PROMOTION = "by the target's convention the result has a narrower dtype, or one of another kind"
_AT_A_TIE = "by the target's convention the gradient at a tie or a kink is its own choice"
_HALF_SUMS = "by the target's convention a running sum in half precision has no wider accumulator"
_RUNNING = ("cumsum", "cumprod", "logcumsumexp")
_NUDGE = 32
"""In roundings."""


def in_force(target: Target, settings: Settings) -> frozenset[Convention]:
    return frozenset(map(Convention, target.conventions)) | settings.conventions


def notes(conventions: frozenset[Convention]) -> list[str]:
    meanings = [meaning for convention, meaning in _MEANINGS.items() if convention in conventions]
    return [f"the target's conventions are not findings: {'; '.join(meanings)}"] if meanings else []


def rules_out(case: Case, conventions: frozenset[Convention]) -> str | None:
    """Why a catalog operator's call is not judged. A sum that stalls has no error that rounding would bound."""
    runs = case.op in _RUNNING and case.dtype in (torch.float16, torch.bfloat16)
    return _HALF_SUMS if runs and Convention.HALF_RUNNING_SUMS in conventions else None


def without_subnormals(case: Case) -> Case:
    def flushed(_: str, spec: Tensor) -> Tensor:
        if not spec.dtype.is_floating_point or spec.dtype.itemsize == 1 or torch.finfo(spec.dtype).tiny > 1e-30:
            return spec
        values = values_of(spec)
        tiny = (values != 0) & (values.abs() < torch.finfo(spec.dtype).tiny)
        return with_values(spec, values.masked_fill(tiny, 0)) if tiny.any() else spec

    return case if case.huge else case.map(flushed)


def unless_at_a_tie(outcome: Outcome, retry: Callable[[Case], Mismatch | None]) -> Outcome:
    """A wrong gradient stays a failure if it is wrong beside the ties too."""
    assert outcome.failure is not None
    if (moved := _without_ties(outcome.failure.ran)) is None or retry(moved):
        return outcome
    doubted = frozenset({Check.GRADIENT})
    return Outcome(Status.INCONCLUSIVE, outcome.signature, frozenset({Check.FORWARD}), _AT_A_TIE, doubted)


def _without_ties(case: Case) -> Case | None:
    """With every element moved a little that is whole, equals another, or equals a Python argument. None if none is."""
    real = {name: values_of(spec) for name, spec in case.arguments.items() if spec.dtype.is_floating_point}
    if not real:
        return None
    sizes = torch.cat(
        [*(values.double().abs().flatten() for values in real.values()), torch.tensor(case.scalars).double().abs()]
    )
    distinct, counts = sizes.unique(return_counts=True)
    generator, moved = torch.Generator().manual_seed(case.seed), {}
    for name, values in real.items():
        wide, spec = values.double(), case.arguments[name]
        tied = (torch.isin(wide.abs(), distinct[counts > 1]) | (wide == wide.round())) & wide.isfinite()
        step = (0.25 + torch.rand(wide.shape, generator=generator)) * max(_NUDGE * unit(values.dtype), 1e-2)
        # Toward zero, unless that could make it subnormal.
        tiny = wide.abs() < 2 * torch.finfo(values.dtype).tiny
        nudged = torch.where(wide == 0, step, wide * torch.where(tiny, 1 + step, 1 - step))
        if tied.any() and not spec.domain.structure:
            moved[name] = with_values(spec, nudged.where(tied, wide).to(values.dtype))
    return case.map(lambda name, spec: moved.get(name, spec)) if moved else None


def conformed(
    case: Case, got: Observation, expected: Observation, conventions: frozenset[Convention]
) -> Observation | None:
    """The outputs in the reference's dtypes, where a convention lets them differ. None if they cannot be compared."""
    dtypes = {spec.dtype for spec in case.arguments.values()}
    promotes = Convention.INTEGER_PROMOTION in conventions and (len(dtypes) != 1 or not all(map(inexact, dtypes)))
    result = dict(got)
    for slot, value in got.items():
        wanted = expected.get(slot)
        if not (isinstance(value, torch.Tensor) and isinstance(wanted, torch.Tensor)) or value.dtype == wanted.dtype:
            continue
        whole = not (inexact(value.dtype) or inexact(wanted.dtype) or torch.bool in (value.dtype, wanted.dtype))
        if whole and promotes and value.shape == wanted.shape:
            # A narrower sum wraps around.
            result[slot] = wanted.where(wanted.to(value.dtype).long() == value.long(), value.to(wanted.dtype))
        elif whole and wanted.dtype == torch.int64 and Convention.INDEX_DTYPE in conventions:
            result[slot] = value.long()
        elif promotes:
            if not (inexact(wanted.dtype) and torch.promote_types(value.dtype, wanted.dtype) == value.dtype):
                return None
            result[slot] = value.to(wanted.dtype)
    return result
