"""A trace that runs each step on stand-in tensors, so that a random program knows its shapes, dtypes and aliases."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Domain, Tensor, leaves, substitute
from opparity._cases.draw import Arguments, Draw
from opparity._cases.layouts import overlaps
from opparity._catalog import aliasing
from opparity._catalog.tracing import Trace, Value

MOST_STEPS = 12
_MOST_ELEMENTS = 600_000
# Whether these copy depends on a layout or a dtype, and the layout check and the oracle change both.
_MAY_COPY = {"reshape", "flatten", "Tensor.contiguous", "Tensor.to"}


class Unfit(Exception):
    """The move does not suit the values that the program has."""


class Sampled(Trace):
    def __init__(self, d: Draw, entry: str) -> None:
        super().__init__(d, entry)
        self.samples: dict[Value, Any] = {}
        self._unwritable: set[Value] = set()
        self._frozen: list[torch.Tensor] = []
        self._rounded: list[torch.Tensor] = []

    def fresh(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Value:
        """An input. Only integers narrower than C's `int` take extreme values, since only their overflow is defined."""
        dtype = dtype or self.d.dtype
        return self.input(shape, Domain(mild=dtype.is_floating_point or dtype.itemsize >= 4), dtype)

    def given(self, tensor: Tensor) -> Value:
        twins = [value for value, other in self.inputs.items() if tensor.storage is not None and other == tensor]
        value = super().given(tensor)
        self.samples[value] = (
            self.samples[twins[0]] if twins else torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        )
        return value

    def step(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        value = super().step(op, *args, **kwargs)
        step = self.steps[value]
        real_args, real_kwargs = substitute((step.args, step.kwargs), Value, self.samples.__getitem__)
        try:
            sample = self.samples[value] = aliasing.run_step(step, real_args, real_kwargs)
        except (RuntimeError, IndexError, aliasing.Undefined) as error:
            raise Unfit from error
        if len(self.steps) > MOST_STEPS or sum(t.numel() for t in leaves(sample, torch.Tensor)) > _MOST_ELEMENTS:
            raise Unfit
        operands = leaves((step.args, step.kwargs), Value)
        if op in _MAY_COPY:
            self._frozen += [real_args[0], sample]
        if operands[0] in self._unwritable or (torch.is_tensor(sample) and overlaps(sample.shape, sample.stride())):
            self._unwritable.add(value)
        if not all(map(self.exact, operands)):
            self._rounded += leaves(real_args[0] if aliasing.writes(step) else sample, torch.Tensor)
        return value

    def rounded(self, value: Value) -> Value:
        """Note that the value holds the result of arithmetic."""
        self._rounded += [t for t in leaves(self.samples[value], torch.Tensor) if t.is_floating_point()]
        return value

    def exact(self, value: Value) -> bool:
        """Whether every correct target has the same bits here, so that a comparison or a floor is safe."""
        return not any(_among(tensor, self._rounded) for tensor in leaves(self.samples[value], torch.Tensor))

    def writable(self, value: Value) -> bool:
        is_index = value in self.inputs and self.inputs[value].domain.strict
        return not (is_index or value in self._unwritable or _among(self.samples[value], self._frozen))

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(self.samples[value].shape)

    def dtype(self, value: Value) -> torch.dtype:
        return self.samples[value].dtype

    def choose(self, suits: Callable[[Value], object] = lambda _: True) -> Value:
        """A tensor, most often the latest. Indices and masks are read only by the step that they were made for."""
        found = [value for value in reversed(self.samples) if self._is_data(value) and suits(value)]
        if not found:
            raise Unfit
        return found[self.d.integer(0, len(found) - 1) if self.d.chance(0.4) else 0]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back the steps and inputs of a move that turns out to be unfit."""
        before = dict(self.inputs), dict(self.steps), dict(self.samples)
        try:
            yield
        except Unfit:
            self.inputs, self.steps, self.samples = before

    def finished(self) -> Arguments:
        """Returns whatever nothing reads, so that no step is dead. A write counts if its target can be seen."""
        read = {value for step in self.steps.values() for value in leaves((step.args, step.kwargs), Value)}
        results = [value for value, step in self.steps.items() if value not in read and not aliasing.writes(step)]
        targets = [t for step in self.steps.values() if aliasing.writes(step) for t in leaves(step.args[0], Value)]
        written = [self.samples[target] for target in targets]
        for target in written:
            owner = next(v for v, s in self.samples.items() if torch.is_tensor(s) and _among(s, [target]))
            if owner not in self.inputs or not results or self.d.chance(0.3):
                results.append(owner)
        for value, spec in self.inputs.items():
            if _among(self.samples[value], written):
                self.inputs[value] = replace(spec, domain=replace(spec.domain, written=True))
        return self.returning(*dict.fromkeys(results))

    def _is_data(self, value: Value) -> bool:
        sample = self.samples[value]
        is_index = value in self.inputs and self.inputs[value].domain.strict
        return torch.is_tensor(sample) and sample.dtype != torch.bool and not is_index


def _among(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return any(aliasing.shares_storage(tensor, other) for other in others)
