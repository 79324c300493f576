"""Runs cases on the reference and stores them. This is the part of `record` that a worker does."""

import contextlib
import functools
from dataclasses import dataclass, field, replace

import torch

from opparity._aten.precision import AllowedPrecision
from opparity._cases.case import Tensor
from opparity._checks.outcome import Outcome
from opparity._checks.pending import Pending, Refusal
from opparity._checks.reference import CallConvention, LiveReference, stage
from opparity._checks.runner import Runner, Watch
from opparity._checks.runs import execute_alone
from opparity._checks.subject import Subject
from opparity._checks.trial import evidence_from
from opparity._core.errors import summary
from opparity._core.vocabulary import Status
from opparity._goldens import calls, examples, judging, schema, store
from opparity._goldens.arrays import Writer
from opparity._pipeline.context import Job, RunContext

TOO_LARGE = "it is too large for a recording of this size"
_STORING_SECONDS = 600


@dataclass(frozen=True)
class Recorded(Outcome):
    stored: schema.Example | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    size: int = 0


@dataclass(frozen=True)
class RecordJob(Job):
    golden: schema.Golden | None = None
    """Without its cases."""
    most_elements: int | None = None

    def perform(self, context: RunContext, watch: Watch | None) -> list[Outcome]:
        subject, cases = context.subject(self.source), context.cases(self)
        small = [case for case in cases if not self._too_large(sum(tensor.numel for tensor in case.tensors.values()))]
        runner, use = Runner(context.target, context.settings), functools.partial(self._recorded, context, subject)
        told = watch and (lambda phase, places: watch(phase, [cases.index(small[place]) for place in places]))
        outcomes = dict(zip(map(id, small), runner.on_references(subject, small, use, told), strict=True))
        return [outcomes.get(id(case), Outcome(None, reason=TOO_LARGE)) for case in cases]

    def _too_large(self, elements: int) -> bool:
        return self.most_elements is not None and elements > self.most_elements

    def _recorded(self, context: RunContext, subject: Subject, started: Pending | Refusal) -> Outcome:
        """Only a case that reads back, and that the reference passes when it is replayed, is kept."""
        assert self.golden is not None
        if isinstance(started, Pending):
            subject, outputs = started.subject, started.reference.eager.of_kind("output").values()
            if self._too_large(sum(value.numel() for value in outputs if isinstance(value, torch.Tensor))):
                return Outcome(None, reason=TOO_LARGE)
        context.allow(max(context.timeout or 0, _STORING_SECONDS))
        writer = Writer()
        try:
            stored = calls.retyped(_stored(started, writer))
            data = {key: spec.values for key, spec in writer.tensors.items() if isinstance(spec.values, bytes)}
            example = examples.load(stored, self.golden, data)
        except (TypeError, ValueError) as error:
            return Outcome(None, reason=f"it cannot be stored ({summary(error, 160)})")
        if not subject.user_reference:
            itself = replace(subject, function=subject.reference)
            (again,) = judging.evaluate(context, itself, [(example.case, example)], judging.CHECKS, None)
            if again.status is Status.ERROR:
                return again
            if again.status is not Status.PASS or again.difference:
                return Outcome(None, reason="the reference does not give the same result twice")
        return Recorded(Status.PASS, example.case.digest, stored=stored, tensors=writer.tensors, size=example.size)


def _stored(started: Pending | Refusal, writer: Writer) -> schema.Example:
    if isinstance(started, Refusal):
        return store.rejection(started.case, started.error, writer)
    subject, reference = started.subject, started.reference
    assert isinstance(reference, LiveReference)
    got = reference.eager
    if reference.convention.convert:
        # The dtypes of the subject's own results say how far it may round, where it runs on this machine.
        got = stage(subject, subject.function, reference.case, reference.material, CallConvention())
        with contextlib.suppress(Exception):
            execute_alone(got, reference.case.seed)
    evidence = evidence_from(subject, reference, AllowedPrecision(), got, on_trial=False)
    return store.example(reference, evidence, subject.user_reference, writer)
