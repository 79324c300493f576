"""Names a failure's trigger, by taking one thing away at a time from its smallest case."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from opparity._cases.case import Case, Drawn, Tensor, dtype_name, leaves
from opparity._cases.values import values_of, with_values
from opparity._catalog.op import FLOATS
from opparity._checks.outcome import Failure
from opparity._explain import edits
from opparity._explain.conditions import Condition, Trigger
from opparity._explain.edits import Edit
from opparity._explain.shrink_cache import ShrinkCache, passed
from opparity._explain.value_conditions import value_conditions

_LAYOUT_WORDS = {
    "stepped": "has a step",
    "offset": "has a storage offset",
    "sliced": "has gaps between its rows",
    "splat": "is expanded from one element",
    "channels_last": "is channels-last",
    "given": "has the given strides",
}
_MOST_NEIGHBOURS = 8
_FORM_WORDS = {"method": "called as a method", "inplace": "in place", "out": "with out="}
_MODE_WORDS = {"twice": "backward runs twice", "second": "create_graph=True", "checkpoint": "under checkpointing"}
_MODE_WORDS |= {"reentrant": "under reentrant checkpointing"}


def trigger_of(cache: ShrinkCache, failure: Failure) -> Trigger:
    case = failure.case
    if case.invalid is not None:
        how = case.invalid
        return Trigger([Condition(how, how, lambda other: other.invalid == how)])
    edited = [(edit(case), condition) for edit, condition in _structural(case)]
    probes = [(probe, condition) for probe, condition in edited if probe is not None and probe != case]
    dtypes = {dtype: probe for dtype, edit in _other_dtypes(case) if (probe := edit(case)) is not None}
    # One call, so that a compiler builds them all in one graph.
    outcomes = cache.outcomes([*(probe for probe, _ in probes), *dtypes.values()])
    structural = [condition for (_, condition), outcome in zip(probes, outcomes, strict=False) if passed(outcome)]
    by_dtype = dict(zip(dtypes, outcomes[len(probes) :], strict=True))
    clean = {dtype for dtype, outcome in by_dtype.items() if passed(outcome)}
    failing = [dtype for dtype, outcome in by_dtype.items() if cache.same_failure(outcome)]
    if case.placement and not any(condition.key.startswith("placed") for condition in structural):
        structural += _sharded_at_all(cache, case)
    values = value_conditions(cache, case)
    found = [*_dtype_condition(case, clean, failing, bool(values)), *values, *structural]
    found += _size_condition(case, cache.passing)
    return Trigger(found or _of_the_plainest_call(cache, case))


def _of_the_plainest_call(cache: ShrinkCache, case: Case) -> list[Condition]:
    """Where nothing can be taken away, the fault may lie in being so plain, or in an argument that is required.

    These only describe the smallest case. They have no key and exclude no failure.
    """
    texts = _passing(cache, _neighbours(case)) or _passing(cache, _other_modes(case, cache.passing))
    return [Condition(text, "", lambda _: True) for text in texts]


def _passing(cache: ShrinkCache, neighbours: Iterator[tuple[str, Case]]) -> list[str]:
    probes = list(neighbours)[:_MOST_NEIGHBOURS]
    outcomes = cache.outcomes([probe for _, probe in probes])
    return list(dict.fromkeys(text for (text, _), outcome in zip(probes, outcomes, strict=True) if passed(outcome)))


def _other_modes(case: Case, passing: Sequence[Case]) -> Iterator[tuple[str, Case]]:
    """A required mode or dtype has no neighbour that could be guessed, but shrinking may have met one that passes."""

    def modes(one: Case) -> dict[int | str, object]:
        arguments: list[tuple[int | str, object]] = [*enumerate(one.args), *one.kwargs.items()]
        return {place: value for place, value in arguments if isinstance(value, str | torch.dtype)}

    for place, value in modes(case).items():
        for other in sorted({modes(one).get(place) for one in passing} - {None, value}, key=str):
            if isinstance(place, str):
                yield f"{place}={value!r}", replace(case, kwargs=case.kwargs | {place: other})
            else:
                args = (*case.args[:place], other, *case.args[place + 1 :])
                yield f"argument {place + 1} is {value!r}", replace(case, args=args)


def _neighbours(case: Case) -> Iterator[tuple[str, Case]]:
    if case.program is not None:
        return
    if made := case.construction:
        mode = "training" if made.training else "eval"
        yield f"in {mode} mode", replace(case, construction=replace(made, training=not made.training))
    for position, value in enumerate(case.args):
        if type(value) in (bool, int):
            args = (
                *case.args[:position],
                (not value) if type(value) is bool else value + 1,
                *case.args[position + 1 :],
            )
            yield f"argument {position + 1} is {value}", replace(case, args=args)
    scalars = [name for name, tensor in case.arguments.items() if not tensor.ndim and tensor.storage is None]
    for name in scalars:
        tensor = case.tensors[name]
        yield f"{name} is 0-d", case.with_tensor(name, with_values(tensor, values_of(tensor)[None]))


def _structural(case: Case) -> Iterator[tuple[Edit, Condition]]:
    for name, tensor in case.tensors.items():
        if tensor.storage is not None and name in case.arguments:
            yield edits.contiguous(name), Condition(f"{name} shares memory with another argument", "shared", _is_shared)
        elif tensor.layout != "contiguous" and (name in case.arguments or tensor.given is None):
            words = _LAYOUT_WORDS.get(tensor.layout, f"is {tensor.layout}")
            yield edits.contiguous(name), Condition(f"{name} {words}", f"layout {name}", _strided(name))
        if tensor.numel == 0:
            yield (
                _filled,
                Condition(f"{name} is empty", "empty", lambda c: any(t.numel == 0 for t in c.tensors.values())),
            )
    for name, value in _keywords(case).items():
        text = f"{name} is given" if leaves(value, Tensor) else f"{name}={value!r}"
        yield edits.without_keyword(name), Condition(text, f"keyword {name}", _has_keyword(name, value))
    for name, where in case.placement.items():
        yield edits.replicated(name), Condition(f"{name} is {where}", f"placed {name}", _placed(name))
    if case.form != "function":
        condition = Condition(_FORM_WORDS[case.form], case.form, lambda other: other.form == case.form)
        yield edits.setting(form="function", out_layout="contiguous"), condition
    if case.out_layout != "contiguous":
        text = f"out {_LAYOUT_WORDS.get(case.out_layout, f'is {case.out_layout}')}"
        yield (
            edits.setting(out_layout="contiguous"),
            Condition(text, "layout out", lambda c: c.out_layout != "contiguous"),
        )
    if case.producer:
        yield (
            edits.setting(producer=None),
            Condition("x is computed in the same graph", "fused", lambda c: bool(c.producer)),
        )
    yield from _of_autograd(case)


def _sharded_at_all(cache: ShrinkCache, case: Case) -> list[Condition]:
    """Replicating one tensor may only trade a failure for another."""
    text = " and ".join(f"{name} is {where}" for name, where in case.placement.items())
    cured = passed(cache.outcomes([replace(case, placement={})])[0])
    return [Condition(text, "placed", lambda other: bool(other.placement))] * cured


def _of_autograd(case: Case) -> Iterator[tuple[Edit, Condition]]:
    backward = case.backward
    if backward is None:
        return
    if backward.cotangent != "contiguous":
        text = f"the incoming gradient {_LAYOUT_WORDS.get(backward.cotangent, f'is {backward.cotangent}')}"
        strided = Condition(
            text, "cotangent", lambda c: c.backward is not None and c.backward.cotangent != "contiguous"
        )
        yield edits.with_backward(cotangent="contiguous"), strided
    if backward.mode != "plain":
        mode = Condition(
            _MODE_WORDS[backward.mode],
            backward.mode,
            lambda c: c.backward is not None and c.backward.mode == backward.mode,
        )
        yield edits.with_backward(mode="plain"), mode
    frozen = [name for name, t in case.arguments.items() if t.inexact and t.domain.grad and not t.requires_grad]
    if frozen:
        text = f"{' and '.join(frozen)} take{'s' * (len(frozen) == 1)} no gradient"
        some = Condition(text, "frozen", lambda c: any(t.inexact and not t.requires_grad for t in c.arguments.values()))
        yield (lambda c: c.map(lambda name, t: replace(t, requires_grad=True) if name in frozen else t)), some


def _data_dtypes(case: Case) -> list[torch.dtype]:
    """Without indices, and without the masks of a floating-point call."""
    dtypes = [tensor.dtype for tensor in case.tensors.values() if not edits.is_index(tensor)]
    return list(dict.fromkeys([dtype for dtype in dtypes if dtype != torch.bool] or dtypes))


def _other_dtypes(case: Case) -> Iterator[tuple[torch.dtype, Edit]]:
    dtypes = _data_dtypes(case)
    if len(dtypes) > 1:
        yield from ((dtype, edits.in_dtype(dtypes, dtype)) for dtype in dtypes)
    elif dtypes:
        integers = (torch.float32, torch.int64, torch.int32)
        others = FLOATS if dtypes[0].is_floating_point else (torch.float32,) if dtypes[0].is_complex else integers
        yield from ((other, edits.in_dtype(dtypes, other)) for other in others if other != dtypes[0])


def _dtype_condition(
    case: Case, clean: set[torch.dtype], failing: list[torch.dtype], by_value: bool
) -> list[Condition]:
    dtypes = _data_dtypes(case)
    if not clean or (len(dtypes) > 1 and failing):
        return []
    if len(dtypes) > 1:
        return [Condition(" with ".join(map(dtype_name, dtypes)), "mixed dtypes", lambda c: len(_data_dtypes(c)) > 1)]
    kind = _kind(dtypes[0])

    def holds(other: Case) -> bool:
        # The values that it takes scale with the dtype, so a dtype that passed on these may fail on its own.
        return any((_kind(d) == kind and (by_value or d not in clean)) or d in failing for d in _data_dtypes(other))

    text = " or ".join(map(dtype_name, [dtypes[0], *failing]))
    return [Condition(text, "" if by_value and kind == "float" else kind, holds)]


def _size_condition(case: Case, passing: Sequence[Case]) -> list[Condition]:
    size = _largest(case)
    plain = [(name, t.dtype, t.layout) for name, t in case.tensors.items()]
    smaller = (
        c for c in passing if _largest(c) < size and [(n, t.dtype, t.layout) for n, t in c.tensors.items()] == plain
    )
    if size < 4 or not any(smaller):
        return []
    name = next(name for name, tensor in case.arguments.items() if tensor.numel == size)
    return [Condition(f"{name} has {size} or more elements", "", lambda other: _largest(other) >= size * 0.5)]


def _largest(case: Case) -> int:
    return max((tensor.numel for tensor in case.arguments.values()), default=0)


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def _filled(case: Case) -> Case:
    def fill(_: str, tensor: Tensor) -> Tensor:
        shape = tuple(size or 2 for size in tensor.shape)
        return tensor if tensor.numel else replace(tensor, shape=shape, values=Drawn()).laid_out("contiguous")

    return case.map(fill)


def _is_shared(case: Case) -> bool:
    return any(tensor.storage is not None for tensor in case.tensors.values())


def _placed(name: str) -> Callable[[Case], bool]:
    return lambda case: name in case.placement


def _strided(name: str) -> Callable[[Case], bool]:
    return lambda case: name in case.tensors and case.tensors[name].layout != "contiguous"


def _has_keyword(name: str, value: object) -> Callable[[Case], bool]:
    discrete = isinstance(value, bool | str)
    return lambda case: name in (given := _keywords(case)) and (not discrete or given[name] == value)


def _keywords(case: Case) -> dict[str, object]:
    """Those of the call, after those that a module was made with."""
    return (case.construction.kwargs if case.construction else {}) | case.kwargs
