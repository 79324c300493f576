"""The `repeat` check: a call depends on its arguments alone, and leaves nothing behind."""

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from opparity._aten.precision import all_finite, inexact
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import COSTLY, Case, Tensor
from opparity._cases.given import is_dense
from opparity._cases.observation import Slot, identical
from opparity._checks import repro_helpers, reruns
from opparity._checks.assertions import source, value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import LiveReference
from opparity._checks.reruns import Values
from opparity._checks.runs import Run
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._targets.eager import is_eager

_PERIOD = 8
"""One generated case in this many is repeated, unless the check was asked for by name."""
_MEMORY_PERIOD = 32
"""Of those, one in this many is watched for growth."""
_CALLS_TO_FILL_A_CACHE = 130
_FILL = ('torch.set_deterministic_debug_mode("warn")  # fills new tensors with NaN, or the largest integer',)


class _OtherCall(NamedTuple):
    """A call of the subject on its inputs times some factors."""

    case: Case
    run: Run
    factors: dict[str, float]
    all_written: bool
    """New memory was filled, and no result can have come from it."""


def repeats(trial: Trial) -> Mismatch | None:
    period = 1 if trial.settings.checks is not None else _PERIOD
    costly = trial.case.elements > COSTLY and trial.settings.checks is None
    if costly and not trial.case.given:
        return uninitialised(trial) if trial.case.backward else None
    if not reruns.chosen(trial, period) or not (first := reruns.values_of(trial.got)):
        return None
    try:
        other = _on_other_values(trial, filled=costly and _can_fill(trial))
        mismatch = _after_other_values(trial, first, other)
        mismatch = mismatch or (None if other and other.all_written else uninitialised(trial, first))
        mismatch = mismatch or (None if costly else _growth(trial, period))
    except reruns.Raised as raised:
        return reruns.raises(trial, Check.REPEAT, raised)
    trial.judged.add(Check.REPEAT)
    return mismatch


def uninitialised(trial: Trial, first: Values | None = None) -> Mismatch | None:
    if not _can_fill(trial):
        return None
    first = reruns.values_of(trial.got) if first is None else first
    try:
        with _new_memory_filled():
            filled = reruns.values_of(trial.again(trial.case.seed, None))
    except Exception:
        # The same flag selects other algorithms, which need not offer every call.
        return None
    for slot in reruns.changed(first, filled):
        deviation = trial.verdict(slot, filled[slot]).deviation if first[slot].shape == filled[slot].shape else None
        if deviation is not None and _is_fill(deviation.got, filled[slot].dtype) and not _fill_shows(trial, slot):
            mismatch = value_mismatch(Check.REPEAT, slot, deviation)
            # The expected value may have come from uninitialised memory too, so only the fill is looked for.
            message = f"{mismatch.message.partition(', expected')[0]} when new memory is filled with that"
            test = "got == got" if deviation.got != deviation.got else f"got != {deviation.got!r}"
            proof = mismatch.proof[0], f'assert {test}, "it depends on uninitialised memory"'
            return replace(
                mismatch,
                symptom=f"{slot.kind} uninitialised",
                message=f"{message}: it depends on uninitialised memory",
                setup=_FILL,
                proof=proof,
                small=False,
            )
    return None


def _can_fill(trial: Trial) -> bool:
    """Only in eager: a compiler would see the flag and build another graph."""
    return is_eager(trial.target) and not trial.random


def _on_other_values(trial: Trial, filled: bool) -> _OtherCall | None:
    """With new memory `filled`, this call can stand in for the one that looks for uninitialised memory."""
    factors = {name: f for name, spec in trial.case.arguments.items() if (f := _factor(spec)) != 1}
    if not factors:
        return None
    case = reruns.scaled(trial.case, factors)
    try:
        with _new_memory_filled() if filled else contextlib.nullcontext():
            run = trial.again(trial.case.seed, InputBuffers.of(case))
    except Exception:
        # Either side may reject these values, which nobody has vouched for.
        return _on_other_values(trial, filled=False) if filled else None
    return _OtherCall(case, run, factors, filled and not any(map(_may_hold_fill, reruns.values_of(run).values())))


def _may_hold_fill(values: torch.Tensor) -> bool:
    return not inexact(values.dtype) or values.itemsize == 1 or not all_finite(values)


def _after_other_values(trial: Trial, first: Values, other: _OtherCall | None) -> Mismatch | None:
    """Looks at what the call on other values did, then runs the same values again."""
    between: tuple[str, ...] = ()
    if other:
        between = (*reruns.call_source(trial, list(first), other.factors, "call_on_others"), "call_on_others()")
        mismatch = _overwritten(trial, first, other.run, between)
        if mismatch := mismatch or _stale(trial, first, other.run, other.case, between):
            return mismatch
    reseed = [f"torch.manual_seed({trial.case.seed})"] if trial.random else []
    how = "between two calls with the same inputs"
    return reruns.unrepeated(trial, Check.REPEAT, first, reruns.again(trial, trial.case.seed), how, *between, *reseed)


def _factor(spec: Tensor) -> float:
    """Gives other values that the operator accepts as well."""
    unbounded = spec.domain.low == -math.inf and spec.domain.high == math.inf and spec.given is None
    return 1 if not reruns.can_scale(spec) else -0.5 if unbounded else 0.5


def _overwritten(trial: Trial, first: Values, later: Run, between: tuple[str, ...]) -> Mismatch | None:
    """A view of a module's state changes with it, and so does a result that the reference reuses too."""
    inputs = [tensor.untyped_storage() for tensor in trial.got.inputs.tensors.values()]
    for slot in reruns.changed(first, reruns.values_of(trial.got.after(later))):
        value = trial.got.returned[slot]
        if slot.kind != "output" or not is_dense(value) or any(value.untyped_storage() is owned for owned in inputs):
            continue
        if not trial.plain_eager and _reuses_its_result(trial, slot):
            continue
        proof = (
            f"first = {source(slot)}.detach().clone()",
            *between,
            f"torch.testing.assert_close({source(slot)}.detach(), first, rtol=0, atol=0, equal_nan=True)",
        )
        return Mismatch(Check.REPEAT, "overwritten", f"{slot} is overwritten by a later call", proof, reruns.SETUP)
    return None


def _reuses_its_result(trial: Trial, slot: Slot) -> bool:
    first, second = trial.eager.returned.get(slot), trial.live.run(trial.case.seed).returned.get(slot)
    return is_dense(first) and is_dense(second) and first.untyped_storage() is second.untyped_storage()  # type: ignore[union-attr]


def _stale(trial: Trial, first: Values, run: Run, other: Case, between: tuple[str, ...]) -> Mismatch | None:
    """The very same result for other values, where the reference's is quite another."""
    results = reruns.values_of(run)
    same = [slot for slot, value in results.items() if slot in first and identical(value, first[slot])]
    if not same or trial.plain_eager or trial.random:
        return None
    try:
        reference = LiveReference(trial.subject, other, trial.reference.convention)
    except Exception:
        return None
    later = trial.on_other_values(reference, trial.got)
    for slot in same:
        if slot not in reference.eager.seen or slot not in reruns.changed(
            reruns.values_of(trial.eager), reruns.values_of(reference.eager)
        ):
            continue
        deviation = later.verdict(slot, results[slot]).deviation
        if deviation and not deviation.small and not trial.verdict(slot, first[slot]).deviation:
            proof = (
                f"first = torch.as_tensor({source(slot)}).detach().clone()",
                *between[:-1],
                f"got = call_on_others()[{list(first).index(slot)}]",
                'assert not ((got == first) | (got != got)).all(), "other inputs gave the same result"',
            )
            message = f"{slot} stays the same in a later call with other values, unlike in the reference"
            return Mismatch(Check.REPEAT, f"{slot.kind} stale", message, proof, reruns.SETUP)
    return None


@contextlib.contextmanager
def _new_memory_filled() -> Iterator[None]:
    mode, fills = torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        torch.set_deterministic_debug_mode(mode or "warn")
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def _is_fill(value: complex, dtype: torch.dtype) -> bool:
    """A NaN spreads through arithmetic. The largest integer wraps, so any wrong integer may come from it."""
    return value != value or not (dtype.is_floating_point or dtype.is_complex)


def _fill_shows(trial: Trial, slot: Slot) -> bool:
    """In the reference, unless that is what is being judged."""
    if trial.plain_eager:
        return False
    with _new_memory_filled():
        filled = reruns.values_of(trial.live.run(trial.case.seed))
    return (
        slot in filled
        and slot in reruns.changed(reruns.values_of(trial.eager), filled)
        and bool(filled[slot].isnan().any())
    )


def _growth(trial: Trial, period: int) -> Mismatch | None:
    given = trial.subject.op is None and not trial.case.varied
    if trial.case.strided if given else not reruns.chosen(trial, period * _MEMORY_PERIOD):
        return None
    # Freezing hides the objects that exist already, which makes collecting and counting cheap.
    gc.freeze()
    try:
        grown = _grows_by(trial, 1) and _grows_by(trial, _CALLS_TO_FILL_A_CACHE)
    finally:
        gc.unfreeze()
    if not grown:
        return None
    device = repr(trial.got.device)
    proof = (
        "import gc",
        *reruns.call_source(trial, list(reruns.values_of(trial.got))),
        *reruns.function_source(repro_helpers.live_bytes),
        "gc.freeze()",
        "got = []",
        f"for calls in ({_CALLS_TO_FILL_A_CACHE}, 1, 1):",
        "    for _ in range(calls):",
        "        call_again()",
        f"    got.append(live_bytes({device}))",
        'assert not got[0] < got[1] < got[2], f"the bytes held grow with every call: {got}"',
    )
    message = f"each call leaves {grown} more bytes of tensors alive, still after {_CALLS_TO_FILL_A_CACHE} calls"
    return Mismatch(Check.REPEAT, "memory grows", message, proof, reruns.SETUP)


def _grows_by(trial: Trial, warm_up: int) -> int:
    """The bytes that each of two calls in a row adds, after so many others."""
    held = []
    for calls in (warm_up, 1, 1):
        for _ in range(calls):
            reruns.again(trial, trial.case.seed)
        held.append(repro_helpers.live_bytes(trial.got.device))
    return max(0, min(after - before for before, after in itertools.pairwise(held)))
