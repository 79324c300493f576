"""The `rng` check: seeds and saved states repeat, successive draws differ, and the distribution is the reference's."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.observation import Slot, as_tensor, identical, outputs_of
from opparity._checks import reruns
from opparity._checks.distribution import Sampler, Unsteady
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, stage
from opparity._checks.reruns import Values
from opparity._checks.runs import seed_everything
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._targets.base import Batch

_CASES_TESTED = 200
"""About this many of an operator's cases are tested at the default budget, less those with extreme values."""
_LONGEST_PERIOD = 8
_LARGE, _LARGE_PERIOD = 20_000, 4
_COMPILE_PERIOD = 16
_CONVINCING = 64
"""Agreeing with the reference's very draws in this many random elements leaves the statistics nothing to add."""


def draws(trial: Trial) -> Mismatch | None:
    try:
        return _random_call(trial) if trial.random else _unexpected_draws(trial)
    except reruns.Raised as raised:
        return reruns.raises(trial, Check.RNG, raised)
    except Unsteady:
        trial.notes.append("the draws decide the form of some results, so their distribution was not tested")
        return None


def _random_call(trial: Trial) -> Mismatch | None:
    period = min(max(reruns.budget(trial) // _CASES_TESTED, 1), _LONGEST_PERIOD)
    if not reruns.chosen(trial, period) or (trial.subject.op is not None and trial.evidence.extreme_inputs):
        return None
    seed, got = trial.case.seed, reruns.values_of(trial.got)
    sampler = Sampler(trial, got, reruns.values_of(trial.eager))
    if not sampler.outputs or (sampler.elements > _LARGE and not reruns.chosen(trial, period * _LARGE_PERIOD)):
        return None
    how, reseed = "between two calls after the same torch.manual_seed", f"torch.manual_seed({seed})"
    mismatch = reruns.unrepeated(trial, Check.RNG, got, reruns.again(trial, seed), how, reseed)
    # Drawing without a new seed takes a graph of its own.
    if mismatch is None and reruns.chosen(trial, period * (_COMPILE_PERIOD if trial.target.batch_size > 1 else 1)):
        mismatch = _stream(trial, sampler)
    return mismatch or _distribution(trial, sampler)


def _distribution(trial: Trial, sampler: Sampler) -> Mismatch | None:
    one, other = sampler.reference_pair(trial.case.seed)
    outputs = [slot for slot in sampler.outputs if slot in one and slot in other]
    varying = sum(int((one[slot] != other[slot]).sum()) for slot in outputs if one[slot].shape == other[slot].shape)
    same_draws = trial.judged & {Check.FORWARD, Check.LAYOUT} and not trial.doubts and varying >= _CONVINCING
    backward_covered = trial.case.backward is None or Check.GRADIENT in trial.judged
    if trial.plain_eager or (same_draws and backward_covered):
        mismatch, meaningful = None, varying > 0
    else:
        mismatch, meaningful = sampler.compare()
    if meaningful:
        trial.judged.add(Check.RNG)
    return mismatch


def _unexpected_draws(trial: Trial) -> Mismatch | None:
    """The reference draws nothing, so the seed must not matter."""
    seed, state = trial.case.seed, trial.got.rng_after
    drew = state is not None and not torch.equal(state, trial.eager.rng_after)  # type: ignore[arg-type]
    # Only the CPU's generator is watched, so on another device a few cases are simply tried.
    if trial.plain_eager or not (drew or (trial.got.device != "cpu" and reruns.chosen(trial, _LONGEST_PERIOD * 2))):
        return None
    first, second = reruns.values_of(trial.got), reruns.again(trial, seed + 1)
    how = "with the seed, but the reference draws no random numbers"
    return reruns.unrepeated(trial, Check.RNG, first, second, how, f"torch.manual_seed({seed + 1})")


def _stream(trial: Trial, sampler: Sampler) -> Mismatch | None:
    """What shows only when the generator is left to run on from one call to the next."""
    call, device = _unseeded(trial), trial.got.device

    def successive(seed: int) -> list[Values]:
        seed_everything(seed, device)
        return [call(), call()]

    seed_everything(trial.case.seed, device)
    first = call()
    states = [(owner, owner.get_rng_state(*where), where) for owner, where in _generators(device)]
    second = call()
    for owner, state, where in states:
        owner.set_rng_state(state, *where)
    if mismatch := _restored(trial, second, call()):
        return mismatch
    stuck = [slot for slot in sampler.outputs if slot in first and slot not in reruns.changed(first, second)]
    return sampler.frozen(stuck[0], successive) if stuck == sampler.outputs else None


def _restored(trial: Trial, first: Values, second: Values) -> Mismatch | None:
    if _writes_state(trial):
        return None
    for slot in reruns.changed(first, second):
        allowed = reruns.difference(trial, slot, first[slot], second[slot])
        if allowed is not None and not reruns.keeps_state(trial, slot):
            device = trial.got.device
            owners = [("torch", ""), (f"torch.get_device_module({device!r})", repr(device))][: len(_generators(device))]
            proof = (
                *reruns.call_source(trial, [slot]),
                f"saved = [{', '.join(f'{owner}.get_rng_state({where})' for owner, where in owners)}]",
                "first = call_again()[0].clone()",
                *(
                    f"{owner}.set_rng_state(saved[{n}]{where and ', '}{where})"
                    for n, (owner, where) in enumerate(owners)
                ),
                f"torch.testing.assert_close(call_again()[0], first, rtol=0, atol={allowed:.3g}, equal_nan=True)",
            )
            message = f"{slot} differs between two calls from the same saved and restored generator state"
            return Mismatch(Check.RNG, "state not restored", message, proof, reruns.SETUP)
    return None


def _writes_state(trial: Trial) -> bool:
    """Such a module's later calls may rightly differ from its first."""
    after = {name: as_tensor(trial.eager.seen.get(Slot("input", name))) for name in trial.reference.values}
    return any(
        value is not None and name not in trial.case.arguments and not identical(value, trial.reference.values[name])
        for name, value in after.items()
    )


@functools.cache
def _generators(device: str) -> list[tuple[Any, tuple[str, ...]]]:
    """The modules that save and restore a state, each with the arguments that name the device."""
    module = None if device == "cpu" else getattr(torch, torch.device(device).type, None)
    return [
        (torch, ()),
        *[(module, (device,))] * (hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state")),
    ]


def _unseeded(trial: Trial) -> Callable[[], Values]:
    """Runs the subject forward on the target, and leaves the generator where it is."""
    case, material, device = trial.case, trial.reference.material, trial.got.device
    staged = stage(trial.subject, trial.subject.function, case, material, CallConvention(device=device))
    forward = trial.target.prepare(Batch([staged.call], [staged.arguments], [case]))

    def call() -> Values:
        run = replace(staged, inputs=material.fresh(device))
        try:
            with trial.subject.ambient():
                run.seen = outputs_of(forward(*run.arguments)[0])
            return reruns.values_of(run)
        finally:
            trial.subject.restore()

    return call
