"""Holds eager's own tangents to two other opinions, since a wrong forward-mode formula is wrong in float64 too.

A tangent is blamed only where finite differences and reverse mode agree with each other and not with it. Either alone
differs on purpose in places: behind a `detach`, at a kink, or where a matrix is taken to be symmetric.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from opparity._aten.precision import rms, unit, wide
from opparity._cases.observation import Slot
from opparity._checks import wrappers
from opparity._checks.assertions import value_mismatch
from opparity._checks.finite_differences import by_convention
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import seed_everything
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._judge.comparison import Deviation

_STEPS = (1e-6, 3e-5)
_AGREEMENT, _APART = 1e-5, 1e-2
"""Relative to the size of the tangent."""


def tangents(trial: Trial) -> Mismatch | None:
    transform = trial.case.transform
    if not (trial.plain_eager and transform and transform.has_tangents) or trial.random:
        return None
    if by_convention(trial.subject) and any(spec.domain.structure for spec in trial.case.arguments.values()):
        # A tangent's direction would not keep a matrix Hermitian.
        return None
    try:
        return _wrong_tangent(trial)
    except (RuntimeError, ValueError):
        # The call has no float64 kernel or no reverse mode, or a step left its domain.
        return None


def _wrong_tangent(trial: Trial) -> Mismatch | None:
    function, point, directions = _in_float64(trial)
    transform = trial.case.transform
    assert transform is not None
    # A default, such as an epsilon, may follow the dtype. So the formula must be wrong in this very function too.
    centre, formula = wrappers.steps_of(transform)[-1][0](function, transform.axes)(*point)
    slopes = []
    for step in _STEPS:
        ahead, behind = (function(*_moved(point, directions, signed)) for signed in (step, -step))
        slopes.append([(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)])
    for number, (slope, coarser) in enumerate(zip(*slopes, strict=True)):
        slot = Slot("output", f"[1][{number}]")
        got, exact = trial.got.seen[slot], formula[number]
        if got.shape != slope.shape or not (slope.numel() and centre[number].isfinite().all()):
            continue
        size = slope.abs() + rms(slope) + 1e-3 * rms(centre[number])
        allowed = size * max(_APART, 8 * unit(got.dtype))
        apart = torch.minimum((exact - slope).abs(), (got - slope).abs()).nan_to_num(0) / allowed
        apart = apart.where((slope - coarser).abs() < _AGREEMENT * size, 0).nan_to_num(0)
        at = tuple(int(index) for index in torch.unravel_index(apart.argmax(), apart.shape)) if apart.ndim else ()
        if apart[at] > 1 and abs(_by_reverse_mode(function, point, directions, number, at) - slope[at]) < (
            _AGREEMENT * size[at]
        ):
            numbers = got[at].item(), slope[at].item(), allowed[at].item()
            deviation = Deviation(at, *numbers, count=1, shape=tuple(got.shape), small=False)
            return value_mismatch(Check.JVP, slot, deviation, "by finite differences and reverse mode")
    return None


Flat = Callable[..., list[torch.Tensor]]
Directions = list[torch.Tensor | None]


def _in_float64(trial: Trial) -> tuple[Flat, list[torch.Tensor], Directions]:
    """The function that the transform differentiates last, its arguments, and their tangents."""
    case, transform = trial.case, trial.case.transform
    assert transform is not None
    inner = replace(case, transform=replace(transform, kind="jvp") if transform.kind == "jvp twice" else None)

    def widen(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(wide(tensor.dtype)).contiguous()

    run = stage(trial.subject, trial.subject.reference, inner, trial.reference.material, CallConvention(), widen)

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        seed_everything(case.seed, "cpu")
        try:
            with run.ambient():
                results = wrappers.tensors_of(run.call.forward(*(tensor.clone() for tensor in tensors)))
        finally:
            trial.subject.restore()
        return [result for result in results if result.is_floating_point()]

    pairs = zip(run.arguments, transform.axes, strict=True)
    return function, run.arguments, [None if axis is None else wrappers.direction(x) for x, axis in pairs]


def _moved(point: list[torch.Tensor], directions: Directions, step: float | torch.Tensor) -> list[torch.Tensor]:
    return [x if along is None else x + step * along for x, along in zip(point, directions, strict=True)]


def _by_reverse_mode(
    function: Flat, point: list[torch.Tensor], directions: Directions, number: int, at: tuple[int, ...]
) -> float:
    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(*_moved(point, directions, step))[number][at], step)[0].item()
