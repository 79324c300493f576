"""Has cases judged on an executor, keeps count of them, and turns their failures into findings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opparity._cases.case import Case, Drawn, Tensor
from opparity._checks.outcome import Failure, Outcome
from opparity._core.result import Finding
from opparity._core.vocabulary import Check, Status
from opparity._explain import programs
from opparity._explain.causes import Cause, Explainer
from opparity._explain.shrink_cache import Budget
from opparity._locate import parts
from opparity._pipeline.batches import Tally
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor, InProcessExecutor
from opparity._pipeline.findings import ReproFolder, finding_for
from opparity._pipeline.sources import Source
from opparity._repro.literals import INLINE_ELEMENTS

_WORST_FIRST = (Status.CRASH, Status.TIMEOUT, Status.FAIL, Status.ERROR, Status.INCONCLUSIVE, Status.PASS)


class Examiner:
    def __init__(self, context: RunContext, executor: Executor, folder: ReproFolder, checks: frozenset[Check]) -> None:
        self.context, self.checks, self.tally = context, checks, Tally()
        self._executor, self._folder = executor, folder
        self._scope = 0

    def judge(self, source: Source, cases: Sequence[Case]) -> list[Outcome]:
        """For each case, the worst outcome among the target's own variants of it, such as its shardings."""
        variants = [self.context.target.variants(case) for case in cases]
        outcomes = iter(self._evaluate(source, [variant for group in variants for variant in group]))
        return [min([next(outcomes) for _ in group], key=_rank) for group in variants]

    def judge_calls(self, cases: Sequence[Case]) -> list[Outcome]:
        """For programs of one call each. Unrelated calls share a graph here, so a failure must show alone too."""
        outcomes = self.judge(Source(cases[0].op), cases)
        alone: dict[str, bool] = {}
        for number, (case, outcome) in enumerate(zip(cases, outcomes, strict=True)):
            if outcome.failure and outcome.failure.company and not alone.get(case.signature):
                (outcomes[number],) = self.judge(Source(case.op), [case])
                alone[case.signature] = outcomes[number].failure is not None
        return [replace(o, failure=replace(o.failure, company=())) if o.failure else o for o in outcomes]

    def forget_graphs(self) -> None:
        """A kept graph holds several copies of its weights."""
        self._scope += 1

    def explain(self, name: str, failures: Sequence[Failure]) -> Iterator[tuple[Finding, list[int]]]:
        """Each cause, shrunk and with a repro, and the positions of the failures that are put down to it."""
        source, failures = self._as_plain_calls(failures)
        target, positions = self.context.target, {id(failure): number for number, failure in enumerate(failures)}
        budget = Budget(32, 400, target.batch_size) if target.batch_size > 1 else Budget(300, 800)
        explainer = Explainer(
            lambda cases: self._evaluate(source, cases), budget, None, True, self.context.settings.shrink
        )
        for cause in explainer.causes(failures):
            failure = _without_holder(self._with_generated_values(source, cause.failure))
            named = Source(live=replace(self.context.subject(Source(failure.case.op)), name=name))
            cause = replace(cause, failure=failure)
            yield self.report(cause, named), [positions[id(member)] for member in cause.members]

    def report(self, cause: Cause, source: Source) -> Finding:
        return finding_for(cause, source, self.context, InProcessExecutor(self.context), self._folder)

    def _evaluate(self, source: Source, cases: Sequence[Case]) -> list[Outcome]:
        return self._executor.evaluate(Request(source, self.checks, tuple(cases), scope=f"stage {self._scope}"))

    def _as_plain_calls(self, failures: Sequence[Failure]) -> tuple[Source, Sequence[Failure]]:
        """A catalog operator's own case has its keywords ablated, and a repro that reads as the model does."""
        calls = [call for f in failures if not f.case.placement and (call := programs.single_call(f.case))]
        if len(calls) == len(failures) and self._evaluate(Source(calls[0].op), calls[:1])[0].failure:
            plain = [replace(failure, case=call, ran=call) for failure, call in zip(failures, calls, strict=True)]
            return Source(calls[0].op), plain
        return Source(failures[0].case.op), failures

    def _with_generated_values(self, source: Source, failure: Failure) -> Failure:
        """Real tensors that are too large to spell out stay beside the repro only if random ones hide the fault."""
        for number, (name, tensor) in enumerate(failure.case.tensors.items()):
            if _is_stored(tensor) and failure.mismatch.symptom != "timeout":
                case = failure.case.with_tensor(name, replace(tensor, values=Drawn("normal", number)))
                other = self._evaluate(source, [case])[0].failure
                if (
                    other
                    and other.mismatch.kind == failure.mismatch.kind
                    and other.mismatch.small <= failure.mismatch.small
                ):
                    failure = other
        return failure


def _without_holder(failure: Failure) -> Failure:
    """A subgraph with no weight left needs no module in its repro."""
    if failure.case.op != parts.SUBGRAPH or failure.case.state:
        return failure
    case, ran = (replace(case, op=parts.CALL, construction=None) for case in (failure.case, failure.ran))
    return replace(failure, case=case, ran=ran)


def _is_stored(tensor: Tensor) -> bool:
    return tensor.inexact and tensor.numel > INLINE_ELEMENTS and isinstance(tensor.values, bytes)


def _rank(outcome: Outcome) -> int:
    return _WORST_FIRST.index(outcome.status) if outcome.status in _WORST_FIRST else len(_WORST_FIRST)
