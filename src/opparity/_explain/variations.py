"""The conditions of a failure that was found by varying an example: its history, its scalars, and its lengths."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from opparity._cases.case import Axes, Case, Tensor, leaves, with_scalars
from opparity._cases.values import peek, representative, with_values
from opparity._core.text import plural
from opparity._explain import edits
from opparity._explain.conditions import Condition
from opparity._explain.edits import Edit
from opparity._explain.shrink_cache import ShrinkCache

_WIDTHS = (2, 4, 8, 16, 32, 64, 128)
_TRIES_OF_A_GROUP = 24


def departures(case: Case) -> Iterator[tuple[Edit, Condition]]:
    """Each way in which the case is not the example, with the edit that undoes it."""
    if case.history:
        text = f"after {plural(len(case.history), 'earlier call')}{_of_the_earlier_calls(case)}"
        yield Case.alone, Condition(text, "history", lambda other: bool(other.history), trait="after other calls")
    if case.after_a_write:
        condition = Condition("the caller has written to the earlier result", "written", lambda c: c.after_a_write)
        yield edits.setting(after_a_write=False), condition
    if (example := case.example) is None:
        return
    for position, (name, own, usual) in enumerate(zip(_places(case), case.scalars, example.scalars, strict=False)):
        if own != usual and name:
            yield _of_a_scalar(f"{name} is {own!r}", position, usual)
    if _state(case) != _state(example):
        restored = {name: replace(spec, values=example.state[name].values) for name, spec in case.state.items()}
        condition = Condition(
            "the parameters are not the given ones", "parameters", lambda c: _state(c) != _state(example)
        )
        yield edits.setting(state=restored), condition


def _of_a_scalar(text: str, position: int, usual: float) -> tuple[Edit, Condition]:
    condition = Condition(text, f"scalar {position}", lambda case: case.scalars[position] != usual)
    return lambda case: with_scalars(case, {position: usual}), condition


def _state(case: Case) -> list[object]:
    return [spec.values for spec in case.state.values()]


def _places(case: Case) -> list[str]:
    """For each scalar, the argument that it is. Keywords have conditions of their own, and items have no name."""
    counts = [(n, value, len(leaves(value, (int, float)))) for n, value in enumerate(case.args)]
    return [f"argument {n + 1}" if isinstance(v, int | float) else "" for n, v, count in counts for _ in range(count)]


def _of_the_earlier_calls(case: Case) -> str:
    """What they had that this call has not."""
    texts = []
    for name, spec in case.arguments.items():
        if (shapes := [list(call.arguments[name].shape) for call in case.history]) != [list(spec.shape)] * len(shapes):
            texts.append(f"{name} of shape {' then '.join(map(str, shapes))}")
    for position, (name, own) in enumerate(zip(_places(case), case.scalars, strict=False)):
        if name and set(values := [call.scalars[position] for call in case.history]) != {own}:
            texts.append(f"{name} = {' then '.join(map(repr, values))}")
    return f" with {' and '.join(texts[:2])}" if texts else ""


def range_conditions(cache: ShrinkCache, case: Case) -> list[Condition]:
    """The arguments that pass once their values are brought within the example's range."""
    conditions = []
    for name, spec in case.example.arguments.items() if case.example else ():
        if spec.dtype.is_floating_point and spec.numel:
            low, high = (end.item() for end in representative(peek(spec)).double().aminmax())
            if cache.passes(edits.revalued(name, functools.partial(torch.clamp, min=low, max=high))(case)):
                conditions.append(Condition(f"{name} is outside the given range, {low:.3g} to {high:.3g}", "range"))
    return conditions


def length_conditions(cache: ShrinkCache, case: Case) -> list[Condition]:
    """The free axes whose length matters by what divides it, as it does to a tiled kernel."""
    if case.history and cache.budget.width > 1:
        return []
    return [condition for group in case.ties if (condition := _of_a_length(cache, case, group))]


def fails_when_short(cache: ShrinkCache, case: Case) -> bool:
    """Whether it also fails with no free axis longer than 3, so that no least size is needed."""
    for group in case.ties:
        if case.tensors[group[0][0]].shape[group[0][1]] > 3:
            case = _lengthened(case, group, 3)
    return cache.failures([case])[0] is not None


def _of_a_length(cache: ShrinkCache, case: Case, group: Axes) -> Condition | None:
    (name, axis), length = group[0], case.tensors[group[0][0]].shape[group[0][1]]
    cache.extend(_TRIES_OF_A_GROUP, _TRIES_OF_A_GROUP)

    def passes(other: int) -> bool:
        return cache.passes(_lengthened(case, group, other))

    def fails(other: int) -> bool:
        return cache.failures([_lengthened(case, group, other)])[0] is not None

    def own(other: Case) -> int:
        return other.tensors[name].shape[axis]

    power = 1 << length.bit_length()
    if not passes(max(power, _WIDTHS[-1])):
        return None
    widths = (width for width in _WIDTHS if length % width)
    width = next((w for w in widths if all(passes((length // w + turn) * w) for turn in (1, 2, 3))), None)
    if width is not None:
        text, key = f"{name}.shape[{axis}] is not a multiple of {width}", f"multiple {name} {axis}"
        return Condition(text, key, lambda other: own(other) % width > 0) if fails(length + width) else None
    if length != power // 2 and passes(power) and passes(2 * power) and fails(3 * power):
        return Condition(
            f"{name}.shape[{axis}] is not a power of two", f"power {name} {axis}", lambda c: own(c).bit_count() > 1
        )
    return None


def _lengthened(case: Case, group: Axes, length: int) -> Case:
    """By repeating the values."""

    def resized(name: str, spec: Tensor) -> Tensor:
        shape = [length if (name, axis) in group else size for axis, size in enumerate(spec.shape)]
        return (
            spec if tuple(shape) == spec.shape else with_values(spec, edits.cropped(peek(spec), shape, [0] * spec.ndim))
        )

    old = case.tensors[group[0][0]].shape[group[0][1]]
    return edits.with_integers(case.map(resized), old, length) if old > 2 else case.map(resized)
