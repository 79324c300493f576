"""A model as a suite, judged in three stages: the whole, each operator, and then subgraphs."""

import cmath
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from msgspec import structs

from opparity._cases import given
from opparity._cases.case import Case
from opparity._checks import flags
from opparity._checks.outcome import Failure, Outcome
from opparity._checks.subject import Subject
from opparity._core.errors import UsageError, summary
from opparity._core.result import Finding
from opparity._core.text import abridged
from opparity._core.vocabulary import Check, Status, Vary
from opparity._explain import edits
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger
from opparity._locate import effects, parts, places, watching
from opparity._locate.calls import CallJudge, Calls
from opparity._locate.chart import WHOLE, Chart
from opparity._locate.fusions import SubgraphSearch, name_of
from opparity._locate.parts import Part
from opparity._locate.trace import Operation, Trace
from opparity._locate.tracing import trace_of
from opparity._models.graph import Place
from opparity._pipeline.context import Request
from opparity._pipeline.executors import Executor
from opparity._pipeline.failures import FailureSample
from opparity._pipeline.given_plan import variations_of
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._pipeline.triage import Triage
from opparity._store.records import JUDGED, FindingRecord
from opparity._vary.variations import Wanted

_OPTIONS_OF_A_WHOLE = ("plan", "placements")
_NO_PART = "the whole model fails, but no operator or subgraph of it does when it is run on its own"


class Model(Calls):
    def __init__(
        self, source: Source, backward: bool, say: Callable[[str], None] = lambda _: None, chart: Chart | None = None
    ) -> None:
        """`say` is told each stage. A `chart` costs another run of the operators."""
        super().__init__(source, chart)
        self._backward, self._say = backward, say
        self._checks = frozenset({Check.FORWARD, Check.GRADIENT} if backward else {Check.FORWARD})
        self._faults: list[dict[Part, Failure]] = []
        self._whole: Failure | None = None
        self._resized: list[Failure] = []

    def plan(self, executor: Executor, until: float | None) -> Plan:
        context, target = executor.context, executor.context.target
        if self._backward and Check.GRADIENT not in target.checks:
            raise UsageError(f"The {context.settings.target} target computes no gradients, so it has no backward pass.")
        if tied := [name for name in _OPTIONS_OF_A_WHOLE if target.options.get(name) is not None]:
            raise UsageError(
                f"The target option {tied[0]} names the model's own tensors, so it cannot apply to the model's parts. "
                "Leave it out to try every placement of each operator, or use check."
            )
        subject = context.subject(self.source)
        case = whole_call(subject, self._backward)
        try:
            with flags.in_force({}):
                self._trace, self._non_finite, _ = trace_of(subject, subject.function, case)
        except Exception as error:
            cause = summary(error.__cause__ or error)
            raise UsageError(f"{self.source.name} does not run in eager on the CPU: {cause}") from error
        checks = self._checks | (target.checks & {Check.MUTATION})
        return Plan(checks, cases=(given.as_given(case),), budget=1 + len(self._trace.operations))

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        judge, trace, (case,) = CallJudge(executor, request.checks, known), self._trace, executor.context.cases(request)
        self._say("judging the whole model")
        (whole,) = judge.judge(self.source, [case])
        judge.forget_graphs()
        resized = self._at_other_sizes(executor, request, known) if whole.status is Status.PASS else []
        if whole.failure and whole.failure.mismatch.check is Check.MUTATION:
            # Otherwise it is left out: alone, a call may hand back its operand where the model never notices.
            self._checks = request.checks
        judge.checks = self._checks

        self._say(f"judging {len(trace.operations)} operator calls on their own")
        outcomes = _judge_each(trace, judge)
        idle = {} if whole.failure else self._excused(outcomes, executor)
        outcomes |= idle
        self._faults = _by_operator(outcomes)
        self.passed.update(operation.name for operation, outcome in outcomes.items() if outcome.status is Status.PASS)

        subgraphs = SubgraphSearch(trace, judge)
        if (executor.context.target.fuses and whole.status is not Status.PASS) or (whole.failure and not self._faults):
            self._say("searching for subgraphs that fail")
            sound = [op for op, outcome in outcomes.items() if outcome.status in (Status.PASS, Status.INCONCLUSIVE)]
            subgraphs.run([op for op in sound if op not in idle], too_deep=whole.status is Status.INCONCLUSIVE)
        self._faults += subgraphs.found

        counted = [*outcomes.values(), *subgraphs.counted]
        self.notes += [_verdict(whole, bool(self._faults), self._non_finite.spoiled), *self._non_finite.notes()]
        self.notes += [*_on_the_target(outcomes), *subgraphs.notes]
        stepless = {operation.name for operation in trace.operations if operation.step is None and operation.reads}
        if unheld := sorted(filter(watching.computes, stepless)):
            self.notes.append(f"not judged on their own, because a case cannot hold them: {', '.join(unheld)}")
        whole = self._settled(judge.sifted(self.source.name, case, whole), counted, bool(unheld))
        self._whole = whole.failure
        if self.chart:
            self._say("measuring the error of each operator")
            self.chart.count(WHOLE, whole)
            self.chart.measure(trace, outcomes, executor)
        return [whole, *counted, *resized]

    def _excused(self, outcomes: Mapping[Operation, Outcome], executor: Executor) -> dict[Operation, Outcome]:
        """A difference that reaches no result is only a note."""
        failures = {operation: outcome.failure for operation, outcome in outcomes.items() if outcome.failure}
        idle = effects.without_effect(self._trace, failures, executor)
        if idle:
            names, first = abridged(list(dict.fromkeys(operation.name for operation in idle)), 6), idle[0]
            self.notes.append(
                f"the target gets some elements of {names} wrong, but they reach no result of the model; "
                f"the first is in {first.place}: {failures[first].mismatch.message}"
            )
        return {op: replace(outcomes[op], status=Status.PASS, failure=None) for op in idle}

    def _at_other_sizes(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        """The whole model, if its artefact is meant to take other sizes."""
        if not executor.context.target.is_dynamic:
            return []
        self._say("judging the whole model at other sizes")
        outcomes = at_other_sizes(self, executor, request, known)
        self._resized = [outcome.failure for outcome in outcomes if outcome.failure]
        return outcomes

    def claims(self, triage: Triage, sample: FailureSample) -> list[FindingRecord]:
        line = places.definition_of(triage.executor.context.subject(self.source).function)
        resized = [claim for claim, _ in triage.claims(self._resized)] if self._resized else []
        resized = [structs.replace(c, finding=c.finding and placed(c.finding, "", line)) for c in resized]
        if self._whole and not self._faults:
            cause = Cause(self._whole, Trigger(otherwise=_NO_PART), [self._whole])
            finding = placed(triage.finding(self.source, cause), "", line)
            return [FindingRecord(finding.id, 1, cause.severity, finding, triage.scopes(cause))]
        triage = replace(triage, plan=Plan(self._checks))
        found = [pair for failures in self._faults for pair in self._claims_by_place(triage, failures)]
        return [*(claim for _, claim in sorted(found, key=lambda pair: pair[0])), *resized]

    def _settled(self, whole: Outcome, parts: list[Outcome], some_unheld: bool) -> Outcome:
        """The whole model's outcome, given those of its parts. While it is `given`, it must be judged for a pass."""
        known = next((outcome for outcome in parts if outcome.status is Status.KNOWN), None)
        if whole.failure and known and not self._faults:
            self.notes.append("the whole model's failure is put down to the known failures of its parts")
            whole = replace(whole, status=Status.KNOWN, reason=known.reason, failure=None)
        if whole.failure or whole.status is Status.ERROR:
            return whole
        if spoiled := self._non_finite.spoiled:
            return replace(whole, status=Status.INCONCLUSIVE, judged=frozenset(), reason=spoiled, resolution=None)
        if whole.status in JUDGED:
            return whole
        if parts and not some_unheld and all(outcome.status in JUDGED for outcome in parts):
            return replace(whole, given=False)
        return replace(whole, reason=f"{whole.reason}; nor were all of its operators judged on their own")

    def _claims_by_place(self, triage: Triage, failures: Mapping[Part, Failure]) -> Iterator[tuple[int, FindingRecord]]:
        """One for each place, with its position in the model. The places of one cause share its repro."""
        name, part_of = name_of(next(iter(failures))), {id(failure): part for part, failure in failures.items()}
        self._say(f"shrinking {name}")
        for claim, members in self.claims_of(triage, name, list(failures.values())):
            assert claim.finding is not None
            by_place: dict[tuple[Place, ...], list[Part]] = {}
            for part in sorted((part_of[id(member)] for member in members), key=lambda part: part[0].index):
                by_place.setdefault(tuple(operation.place for operation in part), []).append(part)
            earlier: Counter[str] = Counter()
            for spots, (part, *again) in by_place.items():
                module = places.common_module([spot.module for spot in spots])
                key = hashlib.sha256(repr((claim.finding.id, module, earlier[module])).encode()).hexdigest()[:8]
                earlier[module] += 1
                cases, message = 1 + len(again), claim.finding.message + _members(part)
                finding = placed(replace(claim.finding, id=key, cases=cases, message=message), module, spots[0].source)
                yield part[0].index, structs.replace(claim, key=key, cases=cases, finding=finding)


def at_other_sizes(suite: Calls, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
    """The outcomes of the request's one call when its axes have other lengths."""
    (case,) = executor.context.cases(request)
    wanted = Wanted(frozenset({Vary.SIZES}), gradients=case.backward is not None, layouts=False)
    found = variations_of(suite.source, executor, replace(case, given=False, measure=False, backward=None), wanted)
    suite.notes += found.notes
    sizes = replace(request, items=found.cases, scope="other sizes")
    return known.sift(suite.evaluate(executor, sizes), sizes)


def whole_call(subject: Subject, backward: bool) -> Case:
    assert subject.case is not None
    case = subject.case
    if backward and subject.binding:
        raise UsageError("A model file has no backward pass.")
    whole = next(given.gradient_variants(case, ()), None) if backward else edits.without_backward(case)
    if whole is None:
        raise UsageError(f"{case.op} has no backward pass: no input is floating-point, and no parameter is trained.")
    return whole


def _judge_each(trace: Trace, judge: CallJudge) -> dict[Operation, Outcome]:
    """Every operator on its own, which separates its error from the error that it inherits. In the model's order."""
    outcomes: dict[Operation, Outcome] = {}
    last = ""
    for chunk, cases in parts.chunks(trace, [op for op in trace.operations if op.step is not None]):
        if trace.signature(chunk[0]) != last:
            judge.forget_graphs()
        last = trace.signature(chunk[-1])
        outcomes |= zip(chunk, judge.judge_calls([operation.name for operation in chunk], cases), strict=True)
    return {operation: outcomes[operation] for operation in trace.operations if operation in outcomes}


def _by_operator(outcomes: Mapping[Operation, Outcome]) -> list[dict[Part, Failure]]:
    groups: dict[str, dict[Part, Failure]] = {}
    for operation, outcome in outcomes.items():
        if outcome.failure:
            groups.setdefault(operation.name, {})[operation,] = outcome.failure
    return list(groups.values())


def _members(part: Part) -> str:
    if len(part) == 1:
        return ""
    listed = [f"{operation.name} in {operation.place.module or 'the model itself'}" for operation in part]
    return f"; each passes alone: {', '.join(listed)}"


def placed(finding: Finding, module: str, source: str) -> Finding:
    direction = "backward" if finding.check is Check.GRADIENT else "forward"
    return replace(finding, module=module, source=source, direction=direction)


def _verdict(whole: Outcome, found: bool, spoiled: str | None) -> str:
    if whole.failure:
        return f"end to end, the difference is a bug and not rounding: {whole.failure.mismatch.message}"
    if spoiled:
        return f"end to end there is no verdict: {spoiled}"
    if whole.status is Status.PASS:
        hidden = ", so on these inputs the faults that were found do not show in the results" if found else ""
        return f"end to end, any difference from eager is within rounding{hidden}"
    return f"end to end there is no verdict, so the parts decide: {whole.reason}"


def _on_the_target(outcomes: Mapping[Operation, Outcome]) -> list[str]:
    for operation, outcome in outcomes.items():
        values = outcome.failure.mismatch.values if outcome.failure else None
        if values and not cmath.isfinite(complex(values[0])) and cmath.isfinite(complex(values[1])):
            return [f"on the target, non-finite values first appear at {operation.name} in {operation.place}"]
    return []
