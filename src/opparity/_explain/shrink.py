"""Makes a failing case as simple as the budget allows.

The contract: a candidate is kept only if it fails in the same way and is simpler by `complexity`.
Passes run in order, structure before values, since new values cost no compilation.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Case, Drawn, Tensor, substitute
from opparity._cases.generate import with_recipes
from opparity._cases.values import allows, values_of, with_values
from opparity._checks.outcome import Failure
from opparity._explain import edits, programs
from opparity._explain.edits import Edit
from opparity._explain.shrink_cache import ShrinkCache

Replay = Callable[[Mapping[str, int]], Case]
Proposal = Callable[[Case], Sequence[Case | None]]
"""One structural change, with several ways to carry the values over."""
SMALL = 64
_UNSEEN = ("profile", "values", "keywords", "invalid")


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
    steps = len(case.program.steps) if case.program else 0
    sizes = sum(max(t.numel, 1) for t in tensors), sum(sum(t.shape) + t.ndim for t in tensors)
    return steps, sizes[0], oddities, sizes[1], sum(value for _, value in case.choices)


class Shrinker:
    def __init__(self, cache: ShrinkCache, failure: Failure, replay: Replay | None, free_shapes: bool) -> None:
        """`replay` regenerates a call from its decisions. Without one that knows the shapes, they are `free_shapes`."""
        self.best = failure
        self._cache, self._replay, self._free_shapes = cache, replay, free_shapes
        self._recipes = {name: t.values for name, t in failure.case.tensors.items() if isinstance(t.values, Drawn)}

    def run(self) -> Failure:
        if self.best.case.program:
            # Steps have a budget of their own, since what is left of them says more than any size.
            budget = self._cache.budget
            self._cache.extend(budget.signatures * 3 // 2, budget.cases)
            self.best = programs.reduced(self._cache, self.best)
            self._cache.extend(budget.signatures // 2, budget.cases)
        if self._replay and self.best.case.choices and self.best.case.invalid is None:
            self._until_stuck(self._simplest_decisions, self._commoner_decisions, self._smaller_decisions)
        self._until_stuck(self._plainer, self._smaller_shapes)
        self._simpler_values()
        return self.best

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
        changes: list[Edit] = [
            edits.without_backward,
            edits.setting(producer=None),
            edits.setting(out_layout="contiguous"),
        ]
        changes += [edits.setting(form="function", out_layout="contiguous")]
        changes += [edits.with_backward(cotangent="contiguous"), edits.with_backward(mode="plain")] * bool(
            case.backward
        )
        changes += [edits.contiguous(name) for name in case.arguments]
        changes += [
            edits.contiguous(name) for name, t in case.tensors.items() if name not in case.arguments and not t.given
        ]
        changes += [edits.replicated(name) for name in case.placement]
        changes += [edits.without_gradient(name) for name in case.arguments]
        changes += [edits.without_keyword(name) for name in case.kwargs] * (self._replay is not None)
        changes += programs.simplifications(case)
        self._apply_all([_proposal(change) for change in (*changes, self._in_the_first_dtype)])

    def _in_the_first_dtype(self, case: Case) -> Case | None:
        """A replay in another dtype forgets each decision whose options depend on the dtype. Converting keeps them."""
        choices, old = dict(case.choices), case.dtype
        if not (self._replay and choices.get("dtype") and old and old.is_floating_point and case.invalid is None):
            return None
        first = self._replay(choices | {"dtype": 0}).dtype
        return edits.in_dtype([old], first)(case) if first and first.is_floating_point else None

    def _smaller_shapes(self) -> None:
        """Axes of one length usually have to stay equal, so they shrink together before they shrink apart."""
        if not (self._free_shapes or programs.is_generated(self.best.case)):
            return
        for together in (True, False):
            for length, axes in _axis_groups(self.best.case, together):
                if all(self.best.case.tensors[name].shape[axis] == length for name, axis in axes):
                    self._descend(length, functools.partial(self._resizing, axes, together))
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
        candidate = edits.revalued(name, change)(self.best.case)
        failure = candidate and self._cache.failures([candidate])[0]
        self.best = failure or self.best
        return failure is not None

    def _descend(self, value: int, proposal: Callable[[int], Proposal]) -> None:
        """The smallest number that still fails: a ladder first, then the gap below the rung that held."""
        rungs = sorted({n for k in range(value.bit_length()) for n in (2**k, 2**k + 1) if n < value})
        if self._cache.budget.width > 1:
            rungs = [n for n in rungs if n & (n - 1) == 0 or n in (3, 17)]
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
        return [
            next((f for candidate in group if (f := self._cache.failures([candidate])[0])), None) for group in groups
        ]

    def _deciding(self, key: str, value: int, also: Mapping[str, int] | None = None) -> Proposal:
        def propose(case: Case) -> Sequence[Case]:
            assert self._replay is not None
            if dict(case.choices).get(key, value) == value:
                return []
            fresh = self._replay(dict(case.choices) | {key: value} | dict(also or {}))
            return (
                []
                if fresh.signature == case.signature and fresh.backward == case.backward
                else self._carry(case, fresh)
            )

        return propose

    def _resizing(self, axes: Sequence[tuple[str, int]], integers: bool, length: int) -> Proposal:
        def propose(case: Case) -> Sequence[Case]:
            old = case.tensors[axes[0][0]].shape[axes[0][1]]

            def resize(name: str, tensor: Tensor) -> Tensor:
                shape = tuple(length if (name, axis) in axes else n for axis, n in enumerate(tensor.shape))
                return tensor if shape == tensor.shape else _reshaped(tensor, shape)

            fresh = case.map(resize)
            variants = [fresh]
            if integers:
                args, kwargs = substitute(
                    (fresh.args, fresh.kwargs), int, lambda n: length if n == old and type(n) is int else n
                )
                variants += [programs.with_integers(replace(fresh, args=args, kwargs=kwargs), old, length)]
            return [candidate for variant in variants for candidate in self._carry(case, variant)]

        return propose

    def _carry(self, old: Case, fresh: Case) -> list[Case]:
        """The new structure with the old values around the failure, with the culprit alone, and with new draws."""

        def carried(shape_of: Callable[[Tensor], Sequence[int]]) -> Case:
            def carry(name: str, tensor: Tensor) -> Tensor:
                before = old.tensors.get(name)
                if before is None or tensor.domain.structure == "constant" or 0 in (before.numel, tensor.numel):
                    return tensor
                if (before.shape, before.dtype, before.domain) == (tensor.shape, tensor.dtype, tensor.domain):
                    return with_values(tensor, values_of(before))
                values = values_of(before)
                if before.numel == tensor.numel and before.ndim != tensor.ndim:
                    before, values = tensor, values.reshape(tensor.shape)
                window = edits.cropped(values, shape_of(tensor), self._focus(before, values))
                window = edits.converted(window.expand(tensor.shape), tensor.dtype)
                return with_values(tensor, window) if allows(tensor.domain, window) else tensor

            return replace(fresh.map(carry), seed=old.seed)

        free = {
            name: drawn
            for name, drawn in self._recipes.items()
            if name in fresh.tensors and isinstance(fresh.tensors[name].values, Drawn)
        }
        redrawn = [
            with_recipes(fresh, {n: Drawn(d.recipe, d.seed + k) for n, d in free.items()})
            for k in range(2 * bool(free and self._replay))
        ]
        return [
            carried(lambda t: t.shape),
            *(replace(case, seed=old.seed) for case in redrawn),
            carried(lambda t: (1,) * t.ndim),
        ]

    def _focus(self, spec: Tensor, values: torch.Tensor) -> tuple[int, ...]:
        """The element to keep: the one under the worst output if there is such, else the most unusual."""
        index = self.best.mismatch.index
        if spec.ndim == 0:
            return ()
        widest = max((t.shape for t in self.best.case.arguments.values()), key=len)
        if (len(index) == len(widest) and values.isfinite().all()) or self.best.mismatch.shape == widest:
            tail = ((0,) * spec.ndim + index)[-spec.ndim :]
            return tuple(min(i, n - 1) for i, n in zip(tail, spec.shape, strict=True))
        size = values.to(torch.complex128).abs().nan_to_num(torch.inf, torch.inf)
        return tuple(int(i) for i in torch.unravel_index(size.argmax(), spec.shape))


def _proposal(*changes: Edit) -> Proposal:
    return lambda case: [functools.reduce(lambda c, change: c and change(c), changes, case)]  # type: ignore[arg-type, return-value]


def _chained(proposals: Sequence[Proposal]) -> Proposal:
    def propose(case: Case) -> Sequence[Case | None]:
        variants: Sequence[Case | None] = [case]
        for proposal in proposals:
            variants = [variant for variant in proposal(variants[0] or case) if variant] or variants
        return variants

    return propose


def _axis_groups(case: Case, together: bool) -> Iterator[tuple[int, list[tuple[str, int]]]]:
    groups: dict[Any, list[tuple[str, int]]] = {}
    for name, tensor in case.arguments.items():
        for axis, length in enumerate(tensor.shape):
            if length > 1 and (tensor.storage is None or tensor.given is None) and tensor.domain.structure is None:
                keys = [(length,)] if together else [(length, axis - tensor.ndim), (length, name, axis)]
                for key in keys:
                    groups.setdefault(key, []).append((name, axis))
    for key in sorted(groups, key=lambda key: (-key[0], len(key))):
        yield key[0], groups[key]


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
    return torch.where(rounded.to(values.dtype).isfinite(), rounded, wide)
