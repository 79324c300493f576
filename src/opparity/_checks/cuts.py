"""Smaller calls of the reference that give some of the elements of a large value.

Which axes of the inputs belong to an axis of the value is found by trying: the smaller call must give what the whole
one gave at those indices.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch

from opparity._aten.precision import inexact, rms, unit
from opparity._cases.case import Tensor
from opparity._cases.observation import Observation, Slot, as_tensor
from opparity._cases.values import peek, with_values
from opparity._checks.reference import LiveReference
from opparity._checks.subject import Subject

Key = str | Slot
"""An argument by its name, or a cotangent by its value."""
Ties = tuple[tuple[Key, int], ...]
"""The axes of the inputs that are cut along with one axis of the value."""
Indices = Mapping[int, torch.Tensor]
"""For some axes of the value, the indices that are kept. In a pointwise cut, axis 0 holds flattened positions."""
Probes = dict[Hashable, Observation]
"""What the calls that were tried for one trial gave. The gradients of several inputs often need the same."""
_MOST_TRIES, _SHORT_ROW, _COMPARED = 16, 256, 2**16


class Cut:
    def __init__(
        self, subject: Subject, reference: LiveReference, slot: Slot, eager: torch.Tensor, probes: Probes
    ) -> None:
        self._subject, self._reference, self._slot, self._eager = subject, reference, slot, eager
        self._probes = probes
        self._specs: dict[Key, Tensor] = {**reference.case.arguments, **reference.cotangents.specs}  # type: ignore[dict-item]
        self._values: dict[Key, torch.Tensor] = dict(reference.cotangents.values)  # type: ignore[arg-type]
        self._values |= {name: peek(spec) for name, spec in reference.case.arguments.items()}
        self.shape = tuple(eager.shape)
        self.ties: dict[int, Ties] = {}
        self.pointwise = all(_broadcasts(spec.shape, self.shape) for spec in self._specs.values())
        """Each element depends only on the elements of the inputs at its own position."""
        self.pointwise = self.pointwise and self._holds({0: _probe(eager.numel(), 16)})
        for axis in () if self.pointwise else range(eager.ndim):
            self._find(axis)

    def __bool__(self) -> bool:
        return self.pointwise or bool(self.ties)

    def of(self, values: torch.Tensor, indices: Indices) -> torch.Tensor:
        """The part of a tensor in the value's shape."""
        if self.pointwise and values.is_contiguous():
            return values.view(-1)[indices[0]]
        if self.pointwise:
            return values[torch.unravel_index(indices[0], self.shape)]
        return _selected(values, indices)

    def reference(self, indices: Indices, untied: bool = False) -> LiveReference:
        """Raises whatever the reference does. `untied` is for shapes that are not known to fit together."""
        whole = self._reference

        def cut(key: Key, spec: Tensor) -> Tensor:
            if key not in self._specs or not spec.ndim:
                return spec
            own = {axis: indices[at] for at in indices for name, axis in self.ties.get(at, ()) if name == key}
            plain = replace(spec, storage=None, layout="contiguous", given=None)
            if self.pointwise:
                return with_values(plain, self.of(self._values[key].expand(self.shape), indices))
            return with_values(plain, _selected(self._values[key], own)) if own else spec

        case = replace(whole.case.map(cut), untied=untied, given=False)
        return LiveReference(self._subject, case, whole.convention, whole.cotangents.map(case, cut))

    def key(self, indices: Indices) -> Hashable:
        """Equal for the windows of two values that are the same call."""
        ties = (self.shape if self.pointwise else self.ties[axis] for axis in indices)
        return tuple(zip(ties, (kept.numpy().tobytes() for kept in indices.values()), strict=True))

    def elements(self, lengths: Mapping[int, int]) -> int:
        """In the inputs and the value of a call with these lengths on the axes that can be cut."""
        cuts = {tie: lengths[axis] for axis, ties in self.ties.items() for tie in ties}
        shapes = [[cuts.get((key, at), n) for at, n in enumerate(spec.shape)] for key, spec in self._specs.items()]
        return sum(map(math.prod, [*shapes, [lengths.get(axis, n) for axis, n in enumerate(self.shape)]]))

    def _find(self, axis: int) -> None:
        # Kernels are chosen by the length of a short last axis, such as a head's, and cutting it saves little.
        short_row = bool(self.ties) and axis == len(self.shape) - 1 and self.shape[axis] <= _SHORT_ROW
        if self.shape[axis] < 2 or short_row:
            return
        alike = sum(spec.shape.count(self.shape[axis]) for spec in self._specs.values())
        for ties in itertools.islice(self._candidates(axis), _MOST_TRIES):
            self.ties[axis] = ties
            indices = {each: _probe(self.shape[each], 2 if each == axis else 1) for each in self.ties}
            if self._holds(indices, untied=len(ties) < alike):
                return
        self.ties.pop(axis, None)

    def _candidates(self, axis: int) -> Iterator[Ties]:
        """At most one axis of each input. Those in the same place from the right come first, and more before fewer."""
        taken, place = {tie for ties in self.ties.values() for tie in ties}, axis - len(self.shape)
        options: list[list[tuple[Key, int] | None]] = []
        for key, spec in self._specs.items():
            axes = [(key, at) for at, n in enumerate(spec.shape) if n == self.shape[axis] and (key, at) not in taken]
            own = self._slot.kind != "output" and key == self._slot.name
            options += [[(key, axis)] if own else [*axes, None]] if axes else []
        found = (tuple(filter(None, chosen)) for chosen in itertools.islice(itertools.product(*options), 4096))

        def oddness(ties: Ties) -> tuple[int, int]:
            return sum(at - self._specs[key].ndim != place for key, at in ties), -len(ties)

        return iter(sorted(filter(None, found), key=oddness))

    def _holds(self, indices: Indices, untied: bool = True) -> bool:
        """Roughly. Each window that is judged is held to its envelope as well."""
        if (key := (self.key(indices), untied)) not in self._probes:
            try:
                seen = self.reference(indices, untied).eager.seen
            except Exception:
                seen = {}
            self._probes[key] = {slot: value for slot, value in seen.items() if slot.kind != "input"}
        part = as_tensor(self._probes[key].get(self._slot))
        expected = self.of(self._eager, indices)
        if part is None or part.shape != expected.shape:
            return False
        share = unit(part.dtype) ** 0.5 if inexact(part.dtype) else 0
        part, expected = (_thinned(side).double() for side in (part, expected))
        return torch.allclose(part, expected, share, share * rms(expected).sum().item(), equal_nan=True)


def _probe(length: int, count: int) -> torch.Tensor:
    """A few indices, without the first, so that a function of the position does not pass for independent."""
    return (
        torch.linspace(length - 1, length // 3 + (length > 2), min(count, length - 1), dtype=torch.float64)
        .long()
        .unique()
    )


def _thinned(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1)[:: values.numel() // _COMPARED | 1]


def _selected(values: torch.Tensor, indices: Indices) -> torch.Tensor:
    for axis in sorted(indices):
        values = values[(slice(None),) * axis + (indices[axis],)]
    return values


def _broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(shape) <= len(whole) and all(n in (1, m) for n, m in zip(shape[::-1], whole[::-1], strict=False))
