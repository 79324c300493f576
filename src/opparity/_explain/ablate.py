"""Names a failure's trigger, by taking one thing away at a time from its smallest case."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from opparity._cases.case import Backward, Case, Drawn, Tensor, Transform, dtype_name, leaves
from opparity._cases.values import values_of, with_values
from opparity._catalog.op import FLOATS
from opparity._checks.outcome import Failure
from opparity._core.text import abridged, plural
from opparity._explain import edits, variations
from opparity._explain.conditions import Condition, Trigger, traits_of_the_call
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
_MOST_NEIGHBOURS, _MOST_AXES = 8, 4
_FORM_WORDS = {"method": "called as a method", "inplace": "in place", "out": "with out="}
_MODE_WORDS = {"twice": "backward runs twice", "second": "create_graph=True", "checkpoint": "under checkpointing"}
_MODE_WORDS |= {"reentrant": "under reentrant checkpointing"}


def trigger_of(cache: ShrinkCache, failure: Failure) -> Trigger:
    case = failure.case
    if how := case.invalid:
        return Trigger([Condition(how, how, lambda other: other.invalid == how)])
    trigger = _trigger_of_the_call(cache, failure)
    # A call that fails without its transform too was run without it.
    transform = failure.ran.transform
    return Trigger([_under(transform), *trigger.conditions]) if transform else trigger


def _under(transform: Transform) -> Condition:
    texts = {"dual": "with dual tensors", "jvp": "under torch.func.jvp", "jvp twice": "under torch.func.jvp twice"}
    texts |= {"vmap": f"under vmap with in_dims={transform.axes}"}
    return Condition(texts.get(transform.kind, f"forward is under autocast to {dtype_name(transform.dtype)}"))


def _trigger_of_the_call(cache: ShrinkCache, failure: Failure) -> Trigger:
    case = failure.case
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
        # Replicating one tensor may only trade a failure for another.
        text = " and ".join(f"{name} is {where}" for name, where in case.placement.items())
        if cache.passes(replace(case, placement={})):
            structural.append(_having(text, "placed", "sharded"))
    if failure.mismatch.excess:
        # A statistic needs many elements with varied values, which says nothing of the fault's own trigger.
        found = [*_dtype_condition(case, clean, failing, False), *structural]
        return Trigger(found or [Condition("the error is measured over many elements")])
    values = value_conditions(cache, case)
    lengths = variations.length_conditions(cache, case)
    if case.ties:
        cache.extend(signatures=16, cases=100)
    # One term among many may be lost in a coarser dtype, which is then no condition.
    found = [] if lengths and failing else _dtype_condition(case, clean, failing, bool(values))
    found += [*values, *structural, *lengths]
    found += [] if lengths and variations.fails_when_short(cache, case) else _size_conditions(cache, case)
    return Trigger(found or variations.range_conditions(cache, case) or _of_the_plainest_call(cache, case))


def _of_the_plainest_call(cache: ShrinkCache, case: Case) -> list[Condition]:
    """Where nothing can be taken away, the fault may lie in being so plain, or in an argument that is required.

    These only describe the smallest case. They have no key and exclude no failure.
    """
    texts = _passing(cache, _neighbours(case)) or _passing(cache, _other_modes(case, cache.passing))
    texts = texts or _axis_texts(case, _smaller(case, cache.passing)) or _passing(cache, _lengthened(case))
    return [Condition(text) for text in texts or _passing(cache, _batched(case))]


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
                yield _with_argument(case, place, other)


def _with_argument(case: Case, position: int, other: object) -> tuple[str, Case]:
    args = (*case.args[:position], other, *case.args[position + 1 :])
    return f"argument {position + 1} is {case.args[position]!r}", replace(case, args=args)


def _neighbours(case: Case) -> Iterator[tuple[str, Case]]:
    if case.program is not None:
        return
    if made := case.construction:
        mode = "training" if made.training else "eval"
        yield f"in {mode} mode", replace(case, construction=replace(made, training=not made.training))
    for position, value in enumerate(case.args):
        if type(value) in (bool, int):
            yield _with_argument(case, position, (not value) if type(value) is bool else value + 1)
    for name, tensor in case.arguments.items():
        if not tensor.ndim and tensor.storage is None:
            yield f"{name} is 0-d", case.with_tensor(name, with_values(tensor, values_of(tensor)[None]))


def _lengthened(case: Case) -> Iterator[tuple[str, Case]]:
    for name, tensor in case.arguments.items():
        for axis in (axis for axis, length in enumerate(tensor.shape) if length == 1 and tensor.storage is None):
            doubled = with_values(tensor, torch.cat([values_of(tensor)] * 2, axis))
            yield f"{name}.shape[{axis}] is 1", replace(case.with_tensor(name, doubled), untied=True)


def _batched(case: Case) -> Iterator[tuple[str, Case]]:
    """With one more leading axis, as a kernel may not expect a sample without a batch."""
    name, first = next(iter(case.arguments.items()), ("", None))
    if first is None or not first.ndim or any(t.storage is not None for t in case.arguments.values()):
        return

    def batched(key: str, tensor: Tensor) -> Tensor:
        alike = key in case.arguments and tensor.ndim == first.ndim
        return with_values(tensor, values_of(tensor)[None]) if alike else tensor

    yield f"{name} has {plural(first.ndim, 'dimension')}", replace(case.map(batched), untied=True)


def _structural(case: Case) -> Iterator[tuple[Edit, Condition]]:
    yield from variations.departures(case)
    for name, tensor in case.tensors.items():
        if tensor.storage is not None and name in case.arguments:
            yield (
                edits.contiguous(name),
                _having(f"{name} shares memory with another argument", "shared", "shared memory"),
            )
        elif tensor.layout != "contiguous" and (name in case.arguments or tensor.given is None):
            text = _laid_out(name, tensor.layout)
            yield edits.contiguous(name), Condition(text, f"layout {name}", partial(_is_strided, name), trait="strided")
        if tensor.numel == 0:
            yield _filled, _having(f"{name} is empty", "empty")
    for name, value in _keywords(case).items():
        text = f"{name} is given" if leaves(value, Tensor) else f"{name}={value!r}"
        trait = f"{name}={value if isinstance(value, bool | str) else '*'}"
        holds = partial(_has_keyword, name, value)
        yield edits.without_keyword(name), Condition(text, f"keyword {name}", holds, trait=trait)
    for name, where in case.placement.items():
        placed = Condition(f"{name} is {where}", f"placed {name}", partial(_is_placed, name), trait="sharded")
        yield edits.replicated(name), placed
    if case.form != "function":
        yield edits.setting(form="function", out_layout="contiguous"), _having(_FORM_WORDS[case.form], case.form)
    if case.out_layout != "contiguous":
        yield (
            edits.setting(out_layout="contiguous"),
            _having(_laid_out("out", case.out_layout), "layout out", "strided out"),
        )
    if case.producer and not (case.producer == "clone" and case.varied):
        yield edits.setting(producer=None), _having("x is computed in the same graph", "fused")
    if case.backward is not None:
        yield from _of_autograd(case, case.backward)


def _of_autograd(case: Case, backward: Backward) -> Iterator[tuple[Edit, Condition]]:
    if backward.cotangent != "contiguous":
        text = _laid_out("the incoming gradient", backward.cotangent)
        yield edits.with_backward(cotangent="contiguous"), _having(text, "cotangent", "strided gradient")
    if backward.mode != "plain":
        yield edits.with_backward(mode="plain"), _having(_MODE_WORDS[backward.mode], backward.mode)
    if frozen := [name for name, t in case.arguments.items() if t.inexact and t.domain.grad and not t.requires_grad]:
        some = _having(f"{' and '.join(frozen)} {'takes' if len(frozen) == 1 else 'take'} no gradient", "frozen")
        yield (lambda c: c.map(lambda name, t: replace(t, requires_grad=True) if name in frozen else t)), some


def _having(text: str, key: str, trait: str = "") -> Condition:
    """A condition that every call with a trait meets. The trait is named as the key is, unless it is given."""
    return Condition(text, key, lambda case: (trait or key) in traits_of_the_call(case), trait=trait or key)


def _laid_out(name: str, layout: str) -> str:
    return f"{name} {_LAYOUT_WORDS.get(layout, f'is {layout}')}"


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
        names = tuple(map(dtype_name, dtypes))
        return [
            Condition(
                " with ".join(names), "mixed dtypes", lambda c: len(_data_dtypes(c)) > 1, names, trait="mixed dtypes"
            )
        ]
    kind = _kind(dtypes[0])

    def holds(other: Case) -> bool:
        # The values that it takes scale with the dtype, so a dtype that passed on these may fail on its own.
        return any((_kind(d) == kind and (by_value or d not in clean)) or d in failing for d in _data_dtypes(other))

    names = tuple(map(dtype_name, [dtypes[0], *failing]))
    return [Condition(" or ".join(names), "" if by_value and kind == "float" else kind, holds, names)]


def _size_conditions(cache: ShrinkCache, case: Case) -> list[Condition]:
    """The axes that cannot be shorter, or the number of elements if it does not matter which axis holds them."""
    size, smaller = _largest(case), _smaller(case, cache.passing)
    if size < 4 or all(_largest(other) >= size for other in smaller):
        return [Condition(text) for text in _axis_texts(case, smaller) if size >= 4]
    name, widest = next((name, tensor) for name, tensor in case.arguments.items() if tensor.numel == size)
    rearranged = []
    if all(tensor.shape == widest.shape for tensor in case.arguments.values() if tensor.numel > 1):
        ones = (1,) * max(1, widest.ndim - 1)
        rearranged = cache.outcomes([_reshaped(case, widest.shape, shape) for shape in ((size, *ones), (*ones, size))])
    texts = _axis_texts(case, smaller, last=widest.ndim == 1 and any(map(passed, rearranged[:1])))
    if not texts or (rearranged and all(map(cache.same_failure, rearranged))):
        texts = [f"{name} has {size} or more elements"]
    return [Condition(text, "", lambda other: _largest(other) >= size * 0.5, elements=size) for text in texts]


def _smaller(case: Case, passing: Sequence[Case]) -> list[Case]:
    """Those that are smaller, and alike in their tensors' dtypes and layouts."""

    def plain(one: Case) -> list[object]:
        return [(name, tensor.dtype, tensor.layout) for name, tensor in one.tensors.items()]

    return [other for other in passing if other.elements < case.elements and plain(other) == plain(case)]


def _axis_texts(case: Case, smaller: Sequence[Case], last: bool = False) -> list[str]:
    """The axes that passing cases shorten, each case speaking only of its longest, which the others may follow.

    `last` says that the only axis of a vector matters as the last one.
    """
    needed: dict[int, list[set[tuple[int, str, int]]]] = {}
    for other in smaller:
        shapes = [(name, tensor.shape, other.tensors[name].shape) for name, tensor in case.arguments.items()]
        shortened = {
            (position, name, -1 if last else axis): length
            for position, (name, mine, theirs) in enumerate(shapes)
            for axis, (length, shorter) in enumerate(zip(mine, theirs, strict=False))
            if 0 < shorter < length and len(mine) == len(theirs)
        }
        if longest := max(shortened.values(), default=0):
            needed.setdefault(longest, []).append({axis for axis, length in shortened.items() if length == longest})
    texts = []
    for length, groups in sorted(needed.items(), reverse=True):
        least = sorted({axis for group in groups if not any(other < group for other in groups) for axis in group})
        names = [f"{name}.shape[{axis}]" for _, name, axis in least]
        axes = " and ".join(names) if len(names) <= _MOST_AXES else abridged(names, _MOST_AXES - 1)
        texts.append(f"{axes} {'is' if len(least) == 1 else 'are'} {length} or more")
    return texts


def _reshaped(case: Case, old: tuple[int, ...], new: tuple[int, ...]) -> Case:
    return case.map(
        lambda _, tensor: with_values(tensor, values_of(tensor).view(new)) if tensor.shape == old else tensor
    )


def _largest(case: Case) -> int:
    return max((tensor.numel for tensor in case.arguments.values()), default=0)


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def _filled(case: Case) -> Case:
    def fill(_: str, tensor: Tensor) -> Tensor:
        shape = tuple(size or 2 for size in tensor.shape)
        return tensor if tensor.numel else replace(tensor, shape=shape, values=Drawn()).laid_out("contiguous")

    return case.map(fill)


def _is_placed(name: str, case: Case) -> bool:
    return name in case.placement


def _is_strided(name: str, case: Case) -> bool:
    return name in case.tensors and case.tensors[name].layout != "contiguous"


def _has_keyword(name: str, value: object, case: Case) -> bool:
    return name in (given := _keywords(case)) and (not isinstance(value, bool | str) or given[name] == value)


def _keywords(case: Case) -> dict[str, object]:
    """Those of the call, after those that a module was made with."""
    return (case.construction.kwargs if case.construction else {}) | case.kwargs
