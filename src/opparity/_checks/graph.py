"""A batch on the target, and fresh tensors for each run of it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.observation import Slot
from opparity._checks import wrappers
from opparity._checks.calls import CallForm
from opparity._checks.guards import Guards
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import Cotangents, Run, execute, renewed, written_to
from opparity._checks.subject import Subject
from opparity._targets.base import Batch, Target
from opparity._targets.eager import is_eager

Member = tuple[Subject, Case, InputBuffers]


class Graph:
    """A batch that the target has prepared. It can be run on other values, and on whatever follows in a sequence.

    For a case with a history it is built for the first call of that, and has had them all.
    """

    def __init__(self, target: Target, members: Sequence[Member]) -> None:
        self._subject, case, _ = members[0]
        origins = [(s, c.origin, InputBuffers.of(c.origin) if c.history else material) for s, c, material in members]
        form = CallForm(bare=True, takes_scalars=bool(case.history) and takes_scalars(self._subject, target))
        convention = CallConvention(device=target.device)
        self._first = [stage(s, s.function, c, material, convention, form=form) for s, c, material in origins]
        self._previous: list[Run] = []
        self._unused = is_eager(target) and not case.guarded
        self._witnessed = is_eager(target) and not self._subject.is_catalog_op
        self._forward = self._prepared(target, origins, [member for _, member, _ in members])
        if (transform := case.transform) and transform.outside:
            bare = self._forward
            whole = wrappers.wrapped(lambda *tensors: bare(*tensors)[0], transform)
            self._forward = lambda *tensors: [whole(*tensors)]
        for turn in range(max(len(member.history) for _, member, _ in members)):
            calls = [
                (member.history or [member])[min(turn, max(len(member.history) - 1, 0))] for _, member, _ in members
            ]
            self._rehearse(calls)

    def _prepared(
        self, target: Target, origins: Sequence[Member], cases: Sequence[Case]
    ) -> Callable[..., Sequence[Any]]:
        if is_eager(target):
            # Not through `self`, since a cycle would keep the tensors until the next collection.
            forward = self._first[0].call.forward
            return lambda *tensors: [forward(*tensors)]
        # Exporters run the example, which may change it. Of the first tensors, only a module's own are used again.
        examples = [
            (replace(run, inputs=material.fresh(run.device, run.case.arguments)) if run.case.state else run).arguments
            for run, (_, _, material) in zip(self._first, origins, strict=True)
        ]
        batch = Batch([run.call for run in self._first], examples, [case for _, case, _ in origins])
        batch.in_sequence = any(case.history for case in cases)
        batch.functions = tuple(None if subject.is_catalog_op else subject.function for subject, _, _ in origins)
        batch.reads_result = any(s.op and (s.op.defined_part or (s.is_catalog_op and s.op.fn)) for s, _, _ in origins)
        if self._subject.binding:
            return batch.forward
        try:
            with self._subject.ambient():
                return target.prepare(batch)
        finally:
            self._subject.restore()

    def _rehearse(self, calls: Sequence[Case]) -> None:
        """An earlier call was judged in its own turn, and may have been refused then."""
        settle = Cotangents(calls[0]) if len(calls) == 1 else None
        with contextlib.suppress(Exception):
            self.run([InputBuffers.of(call) for call in calls], [{} for _ in calls], calls[0].seed, calls, settle)

    def run(
        self,
        materials: Sequence[InputBuffers],
        cotangents: Sequence[dict[Slot, torch.Tensor]],
        seed: int,
        cases: Sequence[Case] = (),
        settle: Cotangents | None = None,
    ) -> list[Run]:
        """`cases` are needed where they differ in more than their values from those that it was built for."""
        cases = cases or [run.case for run in self._first]
        guards = Guards() if cases[0].guarded and self._witnessed else None
        written = written_to(self._previous) if cases[0].after_a_write else contextlib.nullcontext()
        with written, guards or contextlib.nullcontext():
            runs = self._first if self._unused else list(map(renewed, self._first, cases, materials))
            self._unused = False
            for run, weights in zip(runs, cotangents, strict=True):
                run.cotangents = weights
            with self._subject.compilation.witnessed() if self._witnessed else contextlib.nullcontext():
                execute(runs, self._forward, seed, settle, copies=not self._subject.is_catalog_op)
        runs[0].damage = guards.damaged() if guards else None
        self._previous = runs if cases[0].varied else []
        return runs


def takes_scalars(subject: Subject, target: Target) -> bool:
    """Whether Python numbers are arguments in a sequence, as they are of the user's own compiled function."""
    return subject.op is None and target.takes_scalars
