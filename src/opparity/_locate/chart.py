"""What a report shows of a model beyond its result: the cases of each operator, and the error along the way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opparity._cases.case import Case
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Runner
from opparity._core.measurements import MeasuredCall
from opparity._core.vocabulary import Check, Status
from opparity._locate import parts
from opparity._locate.trace import Operation, Trace
from opparity._pipeline.batches import batch_of
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source
from opparity._store.records import Cell

WHOLE = "(the whole model)"
_RAN = (Status.PASS, Status.INCONCLUSIVE)


class Chart:
    def __init__(self) -> None:
        self.path: tuple[MeasuredCall, ...] = ()
        self._outcomes: dict[str, list[Outcome]] = {}

    def count(self, name: str, outcome: Outcome) -> None:
        self._outcomes.setdefault(name, []).append(replace(outcome, failure=None))

    @property
    def cells(self) -> dict[str, tuple[Cell, ...]]:
        return {name: batch_of(name, 0, outcomes, set()).cells for name, outcomes in self._outcomes.items()}

    def measure(self, trace: Trace, outcomes: Mapping[Operation, Outcome], executor: Executor) -> None:
        """A verdict of pass says nothing of the error's size, so those calls are run once more."""
        errors: dict[Operation, tuple[float | None, str]] = {}
        for chunk, cases in parts.chunks(trace, [op for op, seen in outcomes.items() if seen.status in _RAN]):
            try:
                errors |= zip(chunk, executor.call(_errors_of, cases), strict=True)
            except WorkerLost:
                continue
        self.path = tuple(_stop(op, seen, errors.get(op)) for op, seen in outcomes.items() if seen.status)
        for operation, outcome in outcomes.items():
            self.count(operation.name, outcome)


def _errors_of(context: RunContext, cases: Sequence[Case]) -> list[tuple[float | None, str]]:
    """With no tolerance at all, any difference fails, and a failure carries its size."""
    runner = Runner(context.target, replace(context.settings, rtol=0.0, atol=0.0))
    seconds = (context.timeout or 0) + context.target.compile_seconds
    plain = [context.target.variants(case)[0] for case in cases]
    subject = context.subject(Source(cases[0].op))
    outcomes = runner.evaluate(subject, plain, frozenset({Check.FORWARD}), lambda *_: context.allow(seconds))
    return [_error_in(outcome) for outcome in outcomes]


def _error_in(outcome: Outcome) -> tuple[float | None, str]:
    if outcome.status is Status.PASS:
        return 0.0, ""
    if sample := outcome.failure and outcome.failure.mismatch.sample:
        return sample.relative, "the error is not finite" if sample.relative is None else ""
    return None, ""


def _stop(operation: Operation, outcome: Outcome, measured: tuple[float | None, str] | None) -> MeasuredCall:
    assert outcome.status is not None
    error, remark = _error_in(outcome) if outcome.failure else measured or (None, "")
    remark = outcome.failure.mismatch.message if outcome.failure else outcome.reason or remark
    return MeasuredCall(operation.name, *operation.place, outcome.dtype, outcome.status, error, remark)
