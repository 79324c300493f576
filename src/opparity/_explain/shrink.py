"""Makes a failing case as simple as the budget allows.

The contract:

1. One ordering. A candidate is kept only if it is simpler by `complexity`, or differs in its values alone.
2. The same symptom throughout: the same check and symptom (`ShrinkCache.same_failure`), told by the same kind of
   numbers or the same exception, at the same severity (`keeps_symptom`). A program's steps are cut before this applies,
   since its first wrong value may turn into any other further on.
3. Small passes, in order: structure before values, since new values cost no compilation.
4. Each candidate is run once, within a budget that counts steps, so that a seed gives the same result anywhere.
"""

import cmath
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Case, Drawn, Tensor
from opparity._cases.generate import with_recipes
from opparity._cases.values import allows, peek, values_of, with_values
from opparity._checks.outcome import GENERAL_MANNERS, OUT_OF_RANGE, Failure, Mismatch
from opparity._core.vocabulary import Severity
from opparity._explain import dedup, edits, programs
from opparity._explain.conditions import traits_of_the_call
from opparity._explain.edits import Edit
from opparity._explain.shrink_cache import ShrinkCache

Regenerate = Callable[[Mapping[str, int]], Case]
"""Makes the call that follows from a generator's decisions."""
Proposal = Callable[[Case], Sequence[Case | None]]
"""One structural change, with several ways to carry the values over."""
SMALL = 64
_LONG_RUNGS = (2, 129, 4097)
_CLEAR, _TRIES_IN_A_SEQUENCE = 1.5, 6
_UNSEEN = ("profile", "values", "keywords", "invalid", "transform", "resize")


def complexity(case: Case) -> tuple[int, ...]:
    tensors = case.tensors.values()
    oddities = sum(
        (t.layout != "contiguous") + t.requires_grad + (t.storage is not None) + (t.dtype != torch.float32)
        for t in tensors
    )
    oddities += len(case.kwargs) + (case.form != "function") + (case.out_layout != "contiguous") + bool(case.producer)
    oddities += len(case.placement) + programs.oddities(case)
    if case.backward:
        oddities += 1 + (case.backward.cotangent != "contiguous") + (case.backward.mode != "plain")
    steps = (len(case.program.steps) if case.program else 0) + len(case.history) + case.after_a_write
    sizes = sum(max(t.numel, 1) for t in tensors), sum(sum(t.shape) + t.ndim for t in tensors)
    return steps, sizes[0], oddities, sizes[1], sum(value for _, value in case.choices)


def keeps_symptom(old: Failure, new: Failure) -> bool:
    """For two failures of one kind, whether the new one tells the story that the old one told."""
    before, after = old.mismatch, new.mismatch
    sorts = zip(_sorts_of_number(before), _sorts_of_number(after), strict=True)
    return (
        new.severity in (old.severity, Severity.WRONG)
        # One wrong element is plainer than a statistic, and a statistic must stay well past its limit.
        and (after.excess or math.inf) >= (min(before.excess, _CLEAR) if before.excess else math.inf)
        and all(now == was or (was, now) == ("zero", "finite") for was, now in sorts)
        # A manner may go, which shows that it was not the cause, but one that names a cause may not come.
        and (after.manner == before.manner or after.manner not in (OUT_OF_RANGE, *GENERAL_MANNERS))
        # What a wrong sharding rule raises is chance, and the cache already holds a general error to its words.
        and (bool(old.case.placement or dedup.general_key(old)) or dedup.complaint(after) == dedup.complaint(before))
        and ("empty" in traits_of_the_call(old.case) or "empty" not in traits_of_the_call(new.case))
    )


def is_plain(mismatch: Mismatch) -> bool:
    """Whether neither the wrong number nor the right one is zero, infinite or NaN."""
    return set(_sorts_of_number(mismatch)) == {"finite"}


def _sorts_of_number(mismatch: Mismatch) -> list[str]:
    """Of the worst element as it came and as it should be. Among integers, zero is a number like any other."""
    floating = mismatch.expected is not None and "float" in mismatch.expected[0]
    return [
        "nan"
        if cmath.isnan(number)
        else "inf"
        if cmath.isinf(number)
        else "zero"
        if floating and not number
        else "finite"
        for number in map(complex, mismatch.values or (1, 1))
    ]


class Shrinker:
    def __init__(self, cache: ShrinkCache, failure: Failure, regenerate: Regenerate | None, free_shapes: bool) -> None:
        """Without a generator that knows the shapes, they are `free_shapes`."""
        self.best = failure
        self._cache, self._regenerate, self._free_shapes = cache, regenerate, free_shapes
        self._recipes = {name: t.values for name, t in failure.case.tensors.items() if isinstance(t.values, Drawn)}

    def run(self) -> Failure:
        self._shorter_history()
        if self.best.case.large:
            self._smaller_shapes()
            if self.best.case.large:
                return self.best
            self._cache.no_longer_large()
        if self.best.case.program:
            # Steps have a budget of their own, since what is left of them says more than any size.
            budget = self._cache.budget
            self._cache.extend(budget.signatures * 3 // 2, budget.cases)
            self.best = programs.reduced(self._cache, self.best)
            self._cache.extend(budget.signatures // 2, budget.cases)
        if self._regenerate and self.best.case.choices and self.best.case.invalid is None:
            self._until_stuck(self._simplest_decisions, self._commoner_decisions, self._smaller_decisions)
        self._until_stuck(self._plainer, self._smaller_shapes)
        self._simpler_values()
        return self.best

    def _shorter_history(self) -> None:
        """No earlier call, then the likeliest few, then ever shorter stretches taken away."""
        history = self.best.case.history
        if not history or self._apply_first([_proposal(Case.alone)]) is not None:
            return
        self._apply_first([_proposal(edits.setting(after_a_write=False))])
        for few in (history[:1], history[-1:], history[:2], (history[0], history[-1]), history[:3]):
            if self._apply_first([_proposal(edits.setting(history=few))]) is not None:
                break
        length = len(self.best.case.history) // 2
        while length:
            history = self.best.case.history
            rests = [history[:start] + history[start + length :] for start in range(0, len(history), length)]
            found = (self._apply_first([_proposal(edits.setting(history=rest))]) for rest in rests if rest)
            if all(place is None for place in found):
                length //= 2
        if self._cache.budget.width > 1:
            # Each try compiles every call of the sequence, and shares that with no other.
            self._cache.extend(_TRIES_IN_A_SEQUENCE, self._cache.budget.cases)

    def _until_stuck(self, *passes: Callable[[], None]) -> None:
        for _ in range(2 if self._cache.budget.width > 1 else 5):
            before = self.best
            for run in passes:
                run()
            if self.best is before:
                return

    def _simplest_decisions(self) -> None:
        """Every decision back to its first option, and every long axis down to two vectors."""
        choices = [(key, value) for key, value in self.best.case.choices if value and key not in _UNSEEN]
        proposals = [self._deciding(key, 0) for key, _ in choices if not key.startswith("size")]
        proposals += [self._deciding(key, 1 if value <= 32 else 32) for key, value in choices if key.startswith("size")]
        self._apply_all(proposals)

    def _smaller_decisions(self) -> None:
        numbers = [key for key, value in self.best.case.choices if key.startswith(("size", "integer")) and value > 1]
        for key in sorted(numbers, key=dict(self.best.case.choices).__getitem__, reverse=True):
            self._descend(dict(self.best.case.choices).get(key, 0), functools.partial(self._deciding, key))

    def _commoner_decisions(self) -> None:
        """A rank or a layout that cannot be the first option may still be an earlier one."""
        for key, value in self.best.case.choices:
            if key.startswith("rank") and value:
                prefix = f"size{key.removeprefix('rank')}."
                count = math.prod(n for name, n in self.best.case.choices if name.startswith(prefix))
                if self._apply_first([self._deciding(key, 0, {f"{prefix}-1": count})]) is not None:
                    continue
            if key.startswith(("rank", "layout", "cotangent")):
                self._apply_first([self._deciding(key, earlier) for earlier in range(1, min(value, 3))])

    def _plainer(self) -> None:
        case = self.best.case
        changes: list[Edit] = [edits.without_backward, edits.setting(producer=None)]
        changes += [edits.setting(out_layout="contiguous"), edits.setting(form="function", out_layout="contiguous")]
        if case.backward:
            changes += [edits.with_backward(cotangent="contiguous"), edits.with_backward(mode="plain")]
        changes += [edits.contiguous(name) for name, t in case.tensors.items() if name in case.arguments or not t.given]
        changes += [edits.replicated(name) for name in case.placement]
        changes += [edits.without_gradient(name) for name in case.arguments]
        changes += [edits.without_keyword(name) for name in case.kwargs if self._regenerate]
        changes += programs.simplifications(case)
        self._apply_all([_proposal(change) for change in (*changes, self._in_the_first_dtype)])

    def _in_the_first_dtype(self, case: Case) -> Case | None:
        """Converts the tensors, since regenerating would forget each decision whose options depend on the dtype."""
        choices, old = dict(case.choices), case.dtype
        if not (self._regenerate and choices.get("dtype") and old and old.is_floating_point and case.invalid is None):
            return None
        first = self._regenerate(choices | {"dtype": 0}).dtype
        return edits.in_dtype([old], first)(case) if first and first.is_floating_point else None

    def _smaller_shapes(self) -> None:
        """Axes of one length usually have to stay equal, so they shrink together before they shrink apart."""
        if not (self._free_shapes or programs.is_generated(self.best.case)):
            return
        for group in self.best.case.ties:
            name, axis = group[0]
            self._descend(self.best.case.tensors[name].shape[axis], functools.partial(self._resizing, group, True))
        for together in () if self.best.case.ties else (True, False):
            for length, axes in _axis_groups(self.best.case, together):
                if all(self.best.case.tensors[name].shape[axis] == length for name, axis in axes):
                    self._descend(length, functools.partial(self._resizing, axes, together))
        # The user's own tensors keep their axes, by which the trigger names them.
        if self._regenerate or self.best.case.program:
            self._apply_all([_proposal(_without_leading_axis)])

    def _simpler_values(self) -> None:
        for name, spec in self.best.case.arguments.items():
            if spec.numel == 0 or (spec.dtype.itemsize == 1 and spec.inexact):
                continue
            focus = self._focus(spec, values_of(spec))
            constants = (torch.ones_like, lambda v, at=focus: v[at].expand(v.shape))
            if not any(self._try_values(name, change) for change in constants):
                self._blank_stretches(name)
            if spec.dtype.is_floating_point:
                any(self._try_values(name, functools.partial(_significant, digits=digits)) for digits in (1, 2, 4))

    def _blank_stretches(self, name: str) -> None:
        """Replace ever shorter stretches with ones, so that only the elements that matter stand out."""
        count = self.best.case.tensors[name].numel
        length = count // 2
        while length >= max(1, count // 8) and count <= SMALL:
            for start in range(0, count, length):
                stretch = torch.arange(start, min(start + length, count))
                self._try_values(name, lambda v, at=stretch: v.flatten().index_fill(0, at, 1).view(v.shape))  # type: ignore[misc]
            length //= 2

    def _try_values(self, name: str, change: edits.Change) -> bool:
        failure = self._first_alike([edits.revalued(name, change)(self.best.case)])
        self.best = failure or self.best
        return failure is not None

    def _descend(self, value: int, proposal: Callable[[int], Proposal]) -> None:
        """The smallest number that still fails: a ladder first, then the gap below the rung that held."""
        rungs = sorted({n for k in range(value.bit_length()) for n in (2**k, 2**k + 1) if n < value})
        if self._cache.budget.width > 1:
            rungs = [n for n in rungs if n & (n - 1) == 0 or n in (3, 17)]
        if self.best.case.large:
            self._apply_first([proposal(rung) for rung in _LONG_RUNGS if rung <= value // 8])
            return
        found = self._apply_first([proposal(rung) for rung in rungs])
        low = max((rung for rung in (rungs if found is None else rungs[:found])), default=0)
        high = value if found is None else rungs[found]
        while high - low > 1 and (self._cache.budget.width == 1 or high <= 8):
            middle = (low + high) // 2
            low, high = (middle, high) if self._apply_first([proposal(middle)]) is None else (low, middle)

    def _apply_first(self, proposals: Sequence[Proposal]) -> int | None:
        width = max(1, self._cache.budget.width // 2)
        for start in range(0, len(proposals), width):
            for offset, failure in enumerate(self._attempt(proposals[start : start + width])):
                if failure:
                    self.best = failure
                    return start + offset
        return None

    def _apply_all(self, proposals: Sequence[Proposal]) -> None:
        """Try them side by side, then all the good ones at once, or failing that one after another."""
        if self._cache.budget.width > 1:
            good = [(proposal, f) for proposal, f in zip(proposals, self._attempt(proposals), strict=True) if f]
            proposals = [proposal for proposal, _ in good]
            if len(good) > 1 and self._apply_first([_chained(proposals)]) is not None:
                return
        for proposal in proposals:
            self._apply_first([proposal])

    def _attempt(self, proposals: Sequence[Proposal]) -> list[Failure | None]:
        case = self.best.case
        groups = [[c for c in proposal(case) if c and complexity(c) < complexity(case)] for proposal in proposals]
        if self._cache.budget.width > 1:
            self._cache.outcomes([candidate for group in groups for candidate in group])
        return [self._first_alike(group) for group in groups]

    def _first_alike(self, candidates: Sequence[Case | None]) -> Failure | None:
        failures = (self._cache.failures([candidate])[0] for candidate in candidates if candidate)
        return next((failure for failure in failures if failure and keeps_symptom(self.best, failure)), None)

    def _deciding(self, key: str, value: int, also: Mapping[str, int] | None = None) -> Proposal:
        def propose(case: Case) -> Sequence[Case]:
            assert self._regenerate is not None
            if dict(case.choices).get(key, value) == value:
                return []
            fresh = self._regenerate(dict(case.choices) | {key: value} | dict(also or {}))
            unchanged = fresh.signature == case.signature and fresh.backward == case.backward
            return [] if unchanged else self._carry(case, fresh)

        return propose

    def _resizing(self, axes: Sequence[tuple[str, int]], together: bool, length: int) -> Proposal:
        def propose(case: Case) -> Sequence[Case]:
            old = case.tensors[axes[0][0]].shape[axes[0][1]]

            def resize(name: str, tensor: Tensor) -> Tensor:
                shape = tuple(length if (name, axis) in axes else n for axis, n in enumerate(tensor.shape))
                return tensor if shape == tensor.shape else _reshaped(tensor, shape)

            fresh = replace(case.map(resize), untied=case.untied or not together)
            fresh = edits.with_history_alike(case, fresh)
            variants = [fresh, edits.with_integers(fresh, old, length)] if together else [fresh]
            return [candidate for variant in variants for candidate in self._carry(case, variant)]

        return propose

    def _carry(self, old: Case, fresh: Case) -> list[Case]:
        """The new structure with the old values around the failure, with new draws or the last values, and with one."""

        def carried(shape_of: Callable[[Tensor], Sequence[int]], last: bool = False) -> Case:
            def carry(name: str, tensor: Tensor) -> Tensor:
                before = old.tensors.get(name)
                if before is None or tensor.domain.structure == "constant" or 0 in (before.numel, tensor.numel):
                    return tensor
                if (before.shape, before.dtype, before.domain) == (tensor.shape, tensor.dtype, tensor.domain):
                    exact = isinstance(before.values, bytes) and before.geometry == tensor.geometry
                    return replace(tensor, values=before.values) if exact else with_values(tensor, values_of(before))
                values = peek(before)
                if before.numel == tensor.numel and before.ndim != tensor.ndim:
                    before, values = tensor, values.reshape(tensor.shape)
                focus = [length - 1 for length in values.shape] if last else self._focus(before, values)
                window = edits.cropped(values, shape_of(tensor), focus)
                window = edits.converted(window.expand(tensor.shape), tensor.dtype)
                return with_values(tensor, window) if allows(tensor.domain, window) else tensor

            return replace(fresh.map(carry), seed=old.seed)

        if old.large:
            return [carried(lambda t: t.shape)]
        drawn = {name for name, tensor in fresh.tensors.items() if isinstance(tensor.values, Drawn)}
        free = {name: recipe for name, recipe in self._recipes.items() if name in drawn and self._regenerate}
        recipes = [{name: Drawn(d.recipe, d.seed + k) for name, d in free.items()} for k in (0, 1) if free]
        redrawn = [replace(with_recipes(fresh, chosen), seed=old.seed) for chosen in recipes]
        others = redrawn or [carried(lambda t: t.shape, last=True)]
        return [carried(lambda t: t.shape), *others, carried(lambda t: (1,) * t.ndim)]

    def _focus(self, spec: Tensor, values: torch.Tensor) -> tuple[int, ...]:
        """The element to keep: the one under the worst output if there is such, else the most unusual of its row."""
        index = self.best.mismatch.index
        if spec.ndim == 0:
            return ()
        widest = max((t.shape for t in self.best.case.arguments.values()), key=len)
        finite = self.best.case.large or values.to(torch.complex128).isfinite().all()
        if (len(index) == len(widest) and finite) or self.best.mismatch.shape == widest:
            tail = ((0,) * spec.ndim + index)[-spec.ndim :]
            return tuple(min(i, n - 1) for i, n in zip(tail, spec.shape, strict=True))
        if self.best.case.large:
            return (0,) * spec.ndim
        row = index if spec.shape[: len(index)] == self.best.mismatch.shape != spec.shape else ()
        size = values[row].to(torch.complex128).abs().nan_to_num(torch.inf, torch.inf)
        return *row, *(int(i) for i in torch.unravel_index(size.argmax(), size.shape))


def _proposal(change: Edit) -> Proposal:
    return lambda case: [change(case)]


def _chained(proposals: Sequence[Proposal]) -> Proposal:
    def propose(case: Case) -> Sequence[Case | None]:
        variants: Sequence[Case | None] = [case]
        for proposal in proposals:
            variants = [variant for variant in proposal(variants[0] or case) if variant] or variants
        return variants

    return propose


def _axis_groups(case: Case, together: bool) -> Iterator[tuple[int, list[tuple[str, int]]]]:
    """All axes of one length; or else those in one place, each alone, and then a square tensor's with another's."""
    groups: dict[Any, list[tuple[str, int]]] = {}
    for name, tensor in case.arguments.items():
        for axis, length in enumerate(tensor.shape):
            if length > 1 and (tensor.storage is None or tensor.given is None) and tensor.domain.structure is None:
                for key in ((length,), (length, axis - tensor.ndim), (length, name, axis)):
                    groups.setdefault(key, []).append((name, axis))
    keys = sorted(groups, key=lambda key: (-key[0], len(key)))
    yield from ((key[0], groups[key]) for key in keys if (len(key) == 1) == together)
    for length in (key[0] for key in keys if len(key) == 1 and not together):
        for one, other in itertools.combinations(groups[length,], 2):
            if one[0] != other[0] and any(case.tensors[name].shape.count(length) > 1 for name, _ in (one, other)):
                yield length, [one, other]


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A user's strides are kept, since a window on the same storage has them too."""
    resized = replace(tensor, shape=shape, values=Drawn())
    return resized if tensor.given else resized.laid_out(tensor.layout)


def _without_leading_axis(case: Case) -> Case:
    def squeeze(name: str, tensor: Tensor) -> Tensor:
        keep = name not in case.arguments or tensor.ndim < 2 or tensor.shape[0] != 1 or tensor.given
        return tensor if keep else with_values(tensor, values_of(tensor)[0])

    return case.map(squeeze)


def _significant(values: torch.Tensor, digits: int) -> torch.Tensor:
    wide = values.double()
    scale = 10 ** (wide.abs().log10().floor() + 1 - digits)
    rounded = (wide / scale).round() * scale
    return torch.where(rounded.to(values.dtype).double().isfinite(), rounded, wide)
