"""Runs cases on the reference and freezes them. This is the part of `record` that a worker does."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from opparity._cases.case import Case, Tensor
from opparity._checks import errors
from opparity._checks.assess import digest
from opparity._checks.outcome import Outcome
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runner import Pending, Runner, Watch
from opparity._checks.runs import execute_alone
from opparity._checks.subject import Subject
from opparity._checks.trial import Trial
from opparity._core.errors import summary
from opparity._core.vocabulary import Check, Status
from opparity._goldens import calls, examples, schema, store
from opparity._goldens.arrays import Writer
from opparity._goldens.judging import CHECKS, Replayer
from opparity._pipeline.context import Job, RunContext

TOO_LARGE = "it is too large for a recording of this size"
_STORING_SECONDS = 600


@dataclass(frozen=True)
class Recorded(Outcome):
    stored: schema.Example | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    size: int = 0


@dataclass(frozen=True)
class Record(Job):
    golden: schema.Golden | None = None
    """Without its cases."""
    most_elements: int | None = None

    def perform(self, context: RunContext, watch: Watch | None) -> list[Outcome]:
        return _Recorder(context, self).evaluate(context.subject(self.source), context.cases(self), self.checks, watch)


class _Recorder(Runner):
    """A runner that stops when the reference has run."""

    def __init__(self, context: RunContext, job: Record) -> None:
        super().__init__(context.target, context.settings)
        self._context, self._job = context, job

    def is_plain_eager(self, subject: Subject) -> bool:
        return False

    def _start(self, subject: Subject, case: Case, position: int, checks: frozenset[Check]) -> Outcome:
        if self._too_large(sum(tensor.numel for tensor in case.tensors.values())):
            return Outcome(None, reason=TOO_LARGE)
        started = super()._start(subject, case, position, checks)
        if isinstance(started, Outcome):
            return started
        outputs = started.reference.eager.of_kind("output").values()
        if self._too_large(sum(value.numel() for value in outputs if isinstance(value, torch.Tensor))):
            return Outcome(None, reason=TOO_LARGE)
        self._context.allow(max(self._context.timeout or 0, _STORING_SECONDS))
        trial = self._trial(started)
        return self._kept(started.subject, trial.case, lambda writer: store.example(trial, writer))

    def _rejected(self, subject: Subject, case: Case, position: int, rejection: BaseException) -> Outcome:
        if case.invalid is None or not errors.is_refusal(case, rejection):
            return Outcome(None, reason=f"the reference raises {summary(rejection)}")
        return self._kept(subject, case, lambda writer: store.rejection(case, rejection, writer))

    def _too_large(self, elements: int) -> bool:
        return self._job.most_elements is not None and elements > self._job.most_elements

    def _trial(self, started: Pending) -> Trial:
        subject, reference = started.subject, started.reference
        got = reference.eager
        if subject.user_reference or reference.convention.convert:
            # The dtypes of the subject's own results say how far it may round, where it runs on this machine.
            got = replace(got, seen={})
            with contextlib.suppress(Exception):
                got = stage(subject, subject.function, reference.case, reference.material, CallConvention())
                execute_alone(got, reference.case.seed)
            subject.restore()
        setting = (self._target, self._settings, self._grants)
        return Trial(subject, reference, got, cast(Any, None), *setting, plain_eager=False)

    def _kept(self, subject: Subject, case: Case, freeze: Any) -> Outcome:
        """Only a case that reads back, and that the reference passes when it is replayed, is kept."""
        writer = Writer()
        assert self._job.golden is not None
        try:
            stored = calls.retyped(freeze(writer))
            data = {key: cast(bytes, spec.values) for key, spec in writer.tensors.items()}
            example = examples.load(stored, self._job.golden, data)
        except (TypeError, ValueError) as error:
            return Outcome(None, reason=f"it cannot be stored ({summary(error, 160)})")
        if not subject.user_reference:
            replayer = Replayer(self._target, self._settings, [(example.case, example)])
            (again,) = replayer.evaluate(replace(subject, function=subject.reference), [example.case], CHECKS)
            if again.status is Status.ERROR:
                return again
            if again.status is not Status.PASS:
                return Outcome(None, reason="the reference does not give the same result twice")
        return Recorded(Status.PASS, digest(case), stored=stored, tensors=writer.tensors, size=example.size)
