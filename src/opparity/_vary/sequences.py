"""Calls that follow each other on one artefact."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opparity._cases.case import Case
from opparity._cases.layouts import Geometry, geometry
from opparity._cases.values import values_of, with_values

_MOST_PAIRS = 2


def in_sequence(first: Case, calls: Sequence[Case], longest: int) -> Iterator[Case]:
    """Each call after `first` and those before it. After `longest` calls it starts afresh."""
    for start in range(0, len(calls), longest):
        history: tuple[Case, ...] = (first,)
        for call in calls[start : start + longest]:
            yield replace(call, history=history)
            history = (*history, call)


def after_a_write(first: Case) -> Case:
    """The same call again, once the caller has written to its results."""
    return replace(first, history=(first,), after_a_write=True)


def overlapping(case: Case) -> Iterator[Case]:
    """Two alike arguments as halves of one storage that overlap, and then as the same tensor."""
    free = [(name, spec) for name, spec in case.arguments.items() if spec.storage is None and spec.numel > 1]
    pairs = (pair for pair in itertools.combinations(free, 2) if pair[0][1].dtype == pair[1][1].dtype)
    alike = [(one, other) for one, other in pairs if one[1].shape == other[1].shape and one[1].inexact]
    number = 1 + max((spec.storage or 0 for spec in case.tensors.values()), default=0)
    for (name, spec), (other, second) in alike[:_MOST_PAIRS]:
        for offset in (spec.numel // 2, 0):
            memory = torch.cat([values_of(spec).flatten()[:offset], values_of(second).flatten()])
            strides, shared = geometry("contiguous", spec.shape).strides, {}
            for key, start in ((name, 0), (other, offset)):
                own = with_values(spec, memory[start : start + spec.numel].view(spec.shape)).laid_out("contiguous")
                own = replace(own, layout="given", given=Geometry(strides, start, len(memory))) if offset else own
                shared[key] = replace(own, storage=number)
            yield case.map(lambda key, tensor, shared=shared: shared.get(key, tensor))  # type: ignore[misc]
