"""A suite of other code's calls, each a program of one step or a few, which is what `locate` and harvest share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opparity._cases.case import Case, Drawn, Tensor
from opparity._checks.outcome import Failure, Outcome
from opparity._core.vocabulary import Check, Status
from opparity._explain import programs
from opparity._explain.causes import Cause
from opparity._explain.shrink_cache import Evaluate
from opparity._locate import parts
from opparity._locate.chart import Chart
from opparity._pipeline.context import Request
from opparity._pipeline.executors import Executor
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Suite
from opparity._pipeline.triage import Claim, Triage
from opparity._repro.literals import INLINE_ELEMENTS

_WORST_FIRST = (Status.CRASH, Status.TIMEOUT, Status.FAIL, Status.ERROR, Status.INCONCLUSIVE, Status.PASS)


class CallJudge:
    """Has programs judged on an executor, and applies the known failures of the operator that each is named for."""

    def __init__(self, executor: Executor, checks: frozenset[Check], known: KnownFailures) -> None:
        self.checks, self._executor, self._known = checks, executor, known
        self._scope = 0

    def judge(self, source: Source, cases: Sequence[Case]) -> list[Outcome]:
        """For each case, the worst outcome among the target's own variants of it, such as its shardings."""
        variants = [self._executor.context.target.variants(case) for case in cases]
        items = tuple(variant for group in variants for variant in group)
        outcomes = iter(self._executor.evaluate(Request(source, self.checks, items, scope=f"stage {self._scope}")))
        return [min([next(outcomes) for _ in group], key=_rank) for group in variants]

    def judge_calls(self, names: Sequence[str], cases: Sequence[Case]) -> list[Outcome]:
        """For programs of one call each. Unrelated calls share a graph here, so a failure must show alone too."""
        outcomes, failing_alone = [], set()
        for name, case, outcome in zip(names, cases, self.judge(Source(parts.CALL), cases), strict=True):
            if outcome.failure and outcome.failure.company and case.signature not in failing_alone:
                (outcome,) = self.judge(Source(parts.CALL), [case])
            if outcome.failure:
                failing_alone.add(case.signature)
                outcome = replace(outcome, failure=replace(outcome.failure, company=()))
            outcomes.append(self.sifted(name, case, outcome))
        return outcomes

    def sifted(self, name: str, case: Case, outcome: Outcome) -> Outcome:
        return self._known.sift([outcome], Request(Source(label=name), self.checks, (case,)), name)[0]

    def forget_graphs(self) -> None:
        """A kept graph holds several copies of its weights."""
        self._scope += 1


class Calls(Suite):
    """One subject in the totals, whose findings bear the names of its operators."""

    merges = False

    def __init__(self, source: Source, chart: Chart | None) -> None:
        """A `chart` is filled in for a report."""
        super().__init__(source, named=True)
        self.chart = chart
        self.passed: Counter[str] = Counter()
        """The calls that passed, by operator."""

    def claims_of(self, triage: Triage, name: str, failures: Sequence[Failure]) -> list[Claim]:
        """The causes of one operator's or one subgraph's failures, each with its members among them.

        A catalog operator's own case has its keywords ablated, and a repro that reads as the model does.
        """
        plain = [call for f in failures if not f.case.placement and (call := programs.single_call(f.case))]
        triaged = list(failures)
        if len(plain) == len(failures) and triage.evaluator(Source(plain[0].op))(plain[:1])[0].failure:
            triaged = [replace(failure, case=call, ran=call) for failure, call in zip(failures, plain, strict=True)]
        originals = dict(zip(map(id, triaged), failures, strict=True))
        source = Source(triaged[0].case.op, label=name)
        claims = replace(triage, name=name, source=source, passed=self.passed[name]).claims(triaged)
        return [Claim(record, [originals[id(member)] for member in members]) for record, members in claims]

    def presented(self, source: Source, cause: Cause, evaluate: Evaluate) -> tuple[Source, Cause]:
        """Real tensors that are too large to spell out stay beside the repro only if random ones hide the fault."""
        failure = cause.failure
        for number, (name, tensor) in enumerate(failure.case.tensors.items()):
            if _is_stored(tensor) and failure.mismatch.symptom != "timeout":
                case = failure.case.with_tensor(name, replace(tensor, values=Drawn("normal", number)))
                mismatch, other = failure.mismatch, evaluate([case])[0].failure
                if other and other.mismatch.kind == mismatch.kind and other.mismatch.small <= mismatch.small:
                    failure = other
        if failure.case.op == parts.SUBGRAPH and not failure.case.state:
            # With no weight left, the repro needs no module.
            case, ran = (replace(case, op=parts.CALL, construction=None) for case in (failure.case, failure.ran))
            source, failure = replace(source, op=parts.CALL), replace(failure, case=case, ran=ran)
        return source, replace(cause, failure=failure)


def _is_stored(tensor: Tensor) -> bool:
    return tensor.inexact and tensor.numel > INLINE_ELEMENTS and isinstance(tensor.values, bytes)


def _rank(outcome: Outcome) -> int:
    return _WORST_FIRST.index(outcome.status) if outcome.status in _WORST_FIRST else len(_WORST_FIRST)
