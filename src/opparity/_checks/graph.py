"""A batch on the target, and fresh tensors for each run of it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.layouts import overlaps
from opparity._cases.observation import Slot
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import Run, execute
from opparity._checks.subject import Subject, state_of
from opparity._targets.base import Batch, Target
from opparity._targets.eager import is_eager


class Graph:
    """A batch that the target has prepared, which can be run on any values of the same signatures."""

    def __init__(self, target: Target, members: Sequence[tuple[Subject, Case, InputBuffers]]) -> None:
        convention = CallConvention(device=target.device)
        self._first = [
            stage(subject, subject.function, case, material, convention) for subject, case, material in members
        ]
        self._unused = True
        self._subject = subject = members[0][0]
        self._witnessed = is_eager(target) and not subject.is_catalog_op
        if is_eager(target):
            self._forward: Callable[..., Sequence[Any]] = lambda *tensors: [self._first[0].call.forward(*tensors)]
        else:
            # Exporters run the example, which may change it.
            examples = [
                replace(run, inputs=material.fresh(run.device)).arguments
                for run, (_, _, material) in zip(self._first, members, strict=True)
            ]
            batch = Batch([run.call for run in self._first], examples, [case for _, case, _ in members])
            try:
                with subject.ambient():
                    self._forward = target.prepare(batch)
            finally:
                subject.restore()
            self._unused = False

    def run(
        self, materials: Sequence[InputBuffers], cotangents: Sequence[dict[Slot, torch.Tensor]], seed: int
    ) -> list[Run]:
        runs = self._first if self._unused else [_renewed(r, m) for r, m in zip(self._first, materials, strict=True)]
        self._unused = False
        for run, weights in zip(runs, cotangents, strict=True):
            run.cotangents = weights
        with self._subject.compilation.witnessed() if self._witnessed else contextlib.nullcontext():
            execute(runs, self._forward, seed, copies=not self._subject.is_catalog_op)
        return runs


def _renewed(first: Run, material: InputBuffers) -> Run:
    """Fresh arguments for the same call. A module keeps its tensors, which get their values back."""
    inputs = material.fresh(first.device)
    if first.call.owner is not None:
        for name, tensor in state_of(first.call.owner).items():
            if (key := f"self.{name}") in inputs.tensors:
                if not overlaps(tensor.shape, tensor.stride()) and tensor.shape == inputs.tensors[key].shape:
                    tensor.detach().copy_(inputs.tensors[key].detach())
                tensor.grad = None
                inputs.tensors[key] = tensor
    return Run(first.case, inputs, first.call, first.device, subject=first.subject)
