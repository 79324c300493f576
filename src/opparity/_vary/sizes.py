"""Other sizes. Which axes must agree and which are free is learnt by asking the reference."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opparity._cases.case import Axes, Case, Tensor, substitute
from opparity._cases.values import peek
from opparity._checks import reruns
from opparity._vary.contents import Contents, dice_for, holding, shapes_of
from opparity._vary.example import Example

_LENGTHS = (3, 33, 17, 100, 2, 31, 65, 63, 129, 127, 7, 96, 257, 1)
"""Both sides of the usual widths of vectors and tiles."""
_FEW = (3, 33, 17, 100, 257, 1)
"""For a target on which a size costs more, and for a call that cannot be made small."""
_INNER, _LAST = (512, 1025), (4099, 8200)
"""For the axes after the first, and for the last. A kernel mostly gives each index of the first a program."""
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_SMALL, _MOST, _MOST_TRIES, _MIXED = 2**14, 2**17, 80, 6
Lengths = Mapping[Axes, int]


class Sizes:
    def __init__(self, example: Example, contents: Mapping[str, Contents], scalars_follow: bool) -> None:
        """With `scalars_follow`, an integer argument that equals a length may change with it."""
        self._example, self._contents, self._scalars_follow = example, contents, scalars_follow
        self._base: dict[Axes, int] = {}
        """The lengths that make a large example small."""
        alike = _by_length(example.case)
        for length, axes in sorted(alike.items(), reverse=True):
            self._reduce(length, axes)
        self.ties = tuple(group for length, axes in alike.items() for group in self._groups(length, axes))
        self.small = self._first_valid({}) or example.case
        """The example, or a smaller call like it."""
        self.small = replace(self.small, ties=self.ties)

    def cases(self, few: bool) -> Iterator[Case]:
        """Each free axis at many lengths, and then several at once."""
        seen, few = {self._example.case.signature}, few or self.small.large
        for lengths in self._wanted(few):
            case = self._promised(lengths)
            if case is not None and case.signature not in seen:
                seen.add(case.signature)
                yield replace(case, ties=self.ties, untied=False)

    def _wanted(self, few: bool) -> Iterator[Lengths]:
        if self._example.subject.binding:
            # A whole model is slow to judge, and what a file gets wrong is mostly a size that was baked in.
            yield from (
                {group: n} for group in self.ties for n in (self._length(group) + 1, 2 * self._length(group) + 1, 1)
            )
            return
        dice = random.Random(self.small.seed)
        for group in self.ties:
            own = self._length(group)
            rank = max(self.small.tensors[name].ndim for name, _ in group)
            last = any(axis == rank - 1 for _, axis in group)
            long = (*_INNER, *_LAST) if last else _INNER if all(axis for _, axis in group) else ()
            long = () if few or self._loops_over(group) else long
            lengths = (own + 1, *_FEW) if few else (own + 1, own - 1, 2 * own, *_LENGTHS, *long)
            yield from ({group: length} for length in lengths if length)
        for _ in range((2 if few else _MIXED) if len(self.ties) > 1 else 0):
            yield {group: dice.choice((2, 5, 19, 40, 67)) for group in self.ties}

    def _loops_over(self, group: Axes) -> bool:
        """Whether the reference takes a step in Python for each index, which makes a long axis slow to judge."""
        own = self._length(group)
        longer = self._first_valid({group: 2 * own})
        return longer is not None and self._example.steps(longer) - self._example.steps(self.small) >= own

    def _promised(self, lengths: Lengths) -> Case | None:
        """With these lengths, or the least multiples of them that the reference and the contract take."""
        for multiple in _MULTIPLES:
            wanted = self._fitted({group: length * multiple for group, length in lengths.items()})
            if self._elements(wanted) > max(_MOST, 2 * self.small.elements):
                return None
            if found := next(filter(self._example.is_promised, self._resized(wanted)), None):
                return found
        return None

    def _fitted(self, lengths: Lengths) -> Lengths:
        """Shortens the other groups, the outermost first, while the call is much larger than the example."""
        fitted = dict(lengths)
        for group in sorted(set(self.ties) - lengths.keys(), key=lambda group: (group[0][1], group)):
            if self._elements(fitted) > max(_SMALL, 2 * self.small.elements):
                shorter = fitted | {group: min(self._length(group), 2)}
                fitted = shorter if self._example.is_promised(next(self._resized(shorter))) else fitted
        return fitted

    def _reduce(self, length: int, axes: Axes) -> None:
        for shorter in (n for n in (32, 64, 128) if n < length and self._elements({}) > _SMALL):
            if any(map(self._example.is_promised, self._resized({axes: shorter}))):
                self._base[axes] = shorter
                return

    def _groups(self, length: int, axes: Axes) -> Iterator[Axes]:
        """The smallest sets of these equally long axes that can change together."""
        left, tries = _batch_axes(self._example.case, axes) if length == 1 else list(axes), _MOST_TRIES
        # An axis of 1 that changes alone only broadcasts, which says nothing of what the subject takes.
        for size in range(len(left) if length == 1 else 1, len(left) + 1):
            for group in itertools.combinations(left, size):
                if group and set(group) <= set(left) and (tries > 0 or size == len(left)):
                    tries -= 1
                    if self._is_free(group, apart=size < len(left)):
                        left = [axis for axis in left if axis not in group]
                        yield group

    def _is_free(self, group: Axes, apart: bool) -> bool:
        """Apart from its like it must matter too, since a reference that zips two axes only ignores what is added."""
        own = self._length(group)
        longer = self._first_valid({group: own + 1}) or self._first_valid({group: 2 * own})
        if longer is None or not apart or self._example.subject.binding:
            return longer is not None

        def cropped(name: str, spec: Tensor) -> Tensor:
            window = tuple(slice(own if (name, axis) in group else None) for axis in range(spec.ndim))
            return holding(spec, peek(spec)[window]) if name in longer.arguments else spec

        whole, part = (self._example.result(case) for case in (longer, longer.map(cropped)))
        return not (whole and part) or bool(reruns.changed(reruns.values_of(whole), reruns.values_of(part)))

    def _first_valid(self, lengths: Lengths) -> Case | None:
        valid = self._example.is_promised if self._example.subject.binding else self._example.is_valid
        return next(filter(valid, self._resized(lengths)), None)

    def _length(self, group: Axes) -> int:
        name, axis = group[0]
        return self._shapes({})[name][axis]

    def _shapes(self, lengths: Lengths) -> dict[str, tuple[int, ...]]:
        by_axis = {axis: length for each in (self._base, lengths) for group, length in each.items() for axis in group}
        shapes = shapes_of(self._example.case).items()
        return {name: tuple(by_axis.get((name, axis), n) for axis, n in enumerate(shape)) for name, shape in shapes}

    def _elements(self, lengths: Lengths) -> int:
        shapes = self._shapes(lengths)
        return sum(math.prod(shapes[name]) for name in self._example.case.arguments)

    def _resized(self, lengths: Lengths) -> Iterator[Case]:
        """First with the integer arguments that spelled out an old length changed too."""
        case, shapes = self._example.case, self._shapes(lengths)
        if shapes == shapes_of(case):
            yield case
            return
        key, numbers = hash((case.seed, *shapes.values())), {name: n for n, name in enumerate(case.arguments)}

        def drawn(name: str) -> object:
            return self._contents[name].like(dice_for(shapes[name], key, numbers[name]), shapes)

        resized = case.map(lambda name, spec: holding(spec, drawn(name)) if name in numbers else spec)  # type: ignore[arg-type]
        resized = replace(resized, untied=True, seed=key % 2**31)
        pairs = (zip(case.tensors[name].shape, shapes[name], strict=True) for name in numbers)
        renamed = {old: new for lengths in pairs for old, new in lengths if 2 < old != new}
        if self._scalars_follow and any(type(number) is int and number in renamed for number in case.scalars):
            args, kwargs = substitute((resized.args, resized.kwargs), int, lambda n: renamed.get(n, n))
            yield replace(resized, args=args, kwargs=kwargs)
        yield resized


def _by_length(case: Case) -> dict[int, Axes]:
    found: dict[int, list[tuple[str, int]]] = {}
    for name, spec in case.arguments.items():
        for axis, length in enumerate(spec.shape):
            found.setdefault(length, []).append((name, axis))
    return {length: tuple(axes) for length, axes in found.items() if length}


def _batch_axes(case: Case, ones: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    """Of the axes of 1, the leading ones, except in a tensor that broadcasts against a larger one."""

    def broadcasts(shape: tuple[int, ...]) -> bool:
        others = (spec.shape for spec in case.arguments.values() if spec.shape != shape and spec.ndim >= len(shape))
        return any(all(n in (1, m) for n, m in zip(shape[::-1], other[::-1], strict=False)) for other in others)

    return [(name, axis) for name, axis in ones if axis == 0 and not broadcasts(case.tensors[name].shape)]
