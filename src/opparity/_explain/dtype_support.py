"""Detects dtypes that the target corrupts under any operator, so that they are reported once."""

from collections.abc import Callable, Iterator, Sequence

import torch

from opparity._cases.case import HUGE, Case, Tensor, dtype_name
from opparity._cases.values import values_of, with_values
from opparity._checks.outcome import SINGLE_PRECISION, Failure, Outcome
from opparity._explain import edits
from opparity._explain.conditions import Condition, Trigger
from opparity._explain.shrink_cache import Evaluate, only_where

CARRIERS = ("neg", "flip")
"""Both must fail, so that a fault in one of them is not taken for the target's."""
_LENGTH = 32
"""All probes of a dtype have one signature, so they cost one graph."""
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_SYMPTOMS = ("output value", "input value", "dtype")


def uncarried(failures: Sequence[Failure], evaluator: Callable[[str], Evaluate], own: Evaluate) -> dict[int, str]:
    """By a failure's `id`, the first dtype whose values in it the target spoils in the simplest calls.

    `own` evaluates the operator that failed. A call that fails in a narrower dtype too has a fault of its own.
    """
    probes = [(failure, tensor) for failure in failures for tensor in _probes(failure)]
    for name in CARRIERS:
        cases = [Case(name, (tensor, (0,)) if name == "flip" else (tensor,)) for _, tensor in probes]
        outcomes = evaluator(name)(cases) if cases else []
        probes = [probe for probe, outcome in zip(probes, outcomes, strict=True) if outcome.failure]
    found = {id(failure): (failure, tensor.dtype) for failure, tensor in reversed(probes)}
    narrowed = {key: case for key, (failure, dtype) in found.items() if (case := _narrowed(failure, dtype))}
    outcomes = own(list(narrowed.values())) if narrowed else []
    their_own = {key for key, outcome in zip(narrowed, outcomes, strict=True) if outcome.failure}
    return {key: dtype_name(dtype) for key, (_, dtype) in found.items() if key not in their_own}


def in_float32_too(failures: Sequence[Failure], own: Evaluate) -> list[Failure]:
    """The same failures, but an error that looks like float32's is replaced by the float32 call's, if that fails too.

    A formula that cancels loses digits in every dtype, and in float64 may happen to keep about seven.
    """
    narrow = {
        index: case
        for index, failure in enumerate(failures)
        if failure.mismatch.manner == SINGLE_PRECISION
        and (case := edits.in_dtype([torch.float64], torch.float32)(failure.case)) not in (None, failure.case)
    }
    outcomes = own(list(narrow.values())) if narrow else []
    instead = {index: outcome.failure for index, outcome in zip(narrow, outcomes, strict=True)}
    return [
        other if (other := instead.get(index)) and other.mismatch.kind == failure.mismatch.kind else failure
        for index, failure in enumerate(failures)
    ]


def avoiding(dtype: torch.dtype | None, evaluate: Evaluate) -> Evaluate:
    """Runs no case of this dtype."""
    return only_where(lambda case: case.dtype != dtype, evaluate)


def keeping(dtype: torch.dtype | None, evaluate: Evaluate) -> Evaluate:
    """Hides a failure in another dtype, which has another cause. A pass there still tells the trigger something."""

    def same(cases: Sequence[Case]) -> list[Outcome]:
        pairs = zip(cases, evaluate(cases), strict=True)
        return [Outcome(None) if outcome.failure and case.dtype != dtype else outcome for case, outcome in pairs]

    return same


def _narrowed(failure: Failure, dtype: torch.dtype) -> Case | None:
    """Only for an error that is too large to be that of a narrower float."""
    gross = dtype in _NARROWER and not failure.mismatch.small and failure.mismatch.symptom != "dtype"
    case = edits.in_dtype([dtype], _NARROWER[dtype])(failure.case) if gross else None
    return None if case == failure.case else case


def key_of(dtype: str) -> tuple[str, ...]:
    """A target that narrows its inputs and one that narrows its arithmetic have one thing wrong."""
    return (SINGLE_PRECISION,) if getattr(torch, dtype) in _NARROWER else ("uncarried", dtype)


def trigger(found: Trigger, dtype: str) -> Trigger:
    words = f"any operator would do ({' and '.join(CARRIERS)} fail on these {dtype} values too)"
    return Trigger([*found.conditions, Condition(words, "uncarried")])


def _probes(failure: Failure) -> Iterator[Tensor]:
    """For each dtype, the largest values in the call, and the one that should have come back."""
    if failure.mismatch.symptom not in _SYMPTOMS:
        return
    pools: dict[torch.dtype, list[torch.Tensor]] = {}
    if failure.mismatch.expected:
        name, text = failure.mismatch.expected
        dtype = getattr(torch, name)
        number = float(text) if dtype.is_floating_point else int(text)
        pools[dtype] = [torch.tensor([number], dtype=dtype)]
    for spec in failure.ran.tensors.values():
        if 0 < spec.numel <= HUGE and spec.dtype != torch.bool:
            values = values_of(spec).flatten()
            size = values.to(torch.complex128).abs()
            pools.setdefault(spec.dtype, []).append(values[size.topk(min(_LENGTH // 4, len(size))).indices])
    for dtype, pool in pools.items():
        yield with_values(Tensor((_LENGTH,), dtype), torch.cat(pool).repeat(_LENGTH)[:_LENGTH])
