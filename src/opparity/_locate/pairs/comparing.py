"""Two models as a suite: their weights, each part on the reference's inputs, and if need be the whole."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from opparity._aten.precision import grants
from opparity._cases import given
from opparity._cases.case import Backward, Var, dtype_name
from opparity._checks.budget import relative_error
from opparity._checks.outcome import Outcome
from opparity._core.measurements import MeasuredCall
from opparity._core.result import Finding
from opparity._core.settings import Settings
from opparity._core.text import abridged, percent, plural
from opparity._core.vocabulary import Check, Status
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger
from opparity._locate import locating, places
from opparity._locate.calls import Calls
from opparity._locate.chart import WHOLE, Chart
from opparity._locate.pairs import aligning, causes, judging, layers
from opparity._locate.pairs.judging import PartJudge, Verdict
from opparity._locate.pairs.models import Models
from opparity._locate.pairs.parts import Call, Part, operators
from opparity._models.segment import Segment
from opparity._pipeline.context import Request
from opparity._pipeline.executors import Executor, InProcessExecutor
from opparity._pipeline.failures import FailureSample
from opparity._pipeline.findings import finding_for
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._pipeline.triage import Triage
from opparity._store.records import JUDGED, FindingRecord

_ALIKE, _ALIKE_UNITS = 1e-3, 6
"""Values are taken for the same up to this relative distance, or this many roundings."""
_LOSSY = 0.7
_ADD_MOST = 3
_MANY = 12
_HERE = Trigger(otherwise="with the values that the reference has here")
_NO_PART = Trigger(otherwise="the whole model fails, but no part of it does when it is run on its own")
_OVER = Trigger(otherwise="with the given inputs; this module adds the most error")


class Pair(Calls):
    shrinks = False

    def __init__(
        self,
        source: Source,
        backward: bool,
        names: Mapping[str, str] | None = None,
        say: Callable[[str], None] = lambda _: None,
        chart: Chart | None = None,
    ) -> None:
        """`names` maps paths in the reference to those in the subject. `say` is told each stage."""
        super().__init__(source, chart)
        self._backward, self._names, self._say = backward, names, say
        self._verdicts: list[Verdict] = []
        self._weights: list[tuple[Verdict, str, str]] = []
        """Those of which only some elements differ, each with its name in the reference and in the subject."""
        self._wholes: list[Outcome] = []
        self._blame, self._lossiest = causes.Blame([]), list[Part]()

    def plan(self, executor: Executor, until: float | None) -> Plan:
        subject = executor.context.subject(self.source)
        assert subject.case is not None
        self._is_file = subject.binding is not None
        # The weights that a function closes over take gradients in the parts, but not in the whole call.
        closes = self._backward and subject.captured.has_weights and not any(given.gradient_variants(subject.case, ()))
        whole = given.as_given(locating.whole_call(subject, self._backward and not closes))
        self._case = replace(whole, backward=Backward()) if closes else whole
        checks = frozenset({Check.FORWARD, Check.GRADIENT} if self._backward else {Check.FORWARD})
        return Plan(checks, cases=(whole,), budget=1)

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        settings = executor.context.settings
        # A file is first run as it ships, with its runtime's optimisations, and where a crash can be a finding.
        whole = self._whole(executor, request, known) if self._is_file or settings.budget is not None else None
        if whole and whole.failure and not (whole.failure.mismatch.slot or whole.failure.mismatch.symptom == "shape"):
            return self._counted([], [whole])
        self._say("lining the models up")
        with torch.inference_mode(False), torch.no_grad():
            models = Models(executor.context.subject(self.source), self._case, self._names)
            parts = models.matcher and (self._lossy if settings.budget is not None else self._exact)(models, executor)
        outcomes = [self._sifted(verdict, known) for verdict in (*(v for v, _, _ in self._weights), *(parts or ()))]
        self.notes += models.notes
        found = any(outcome.failure or outcome.status is Status.KNOWN for outcome in outcomes)
        settled = bool(outcomes) and models.complete and all(outcome.status in JUDGED for outcome in outcomes)
        if whole is None and not found:
            vouched = Outcome(Status.PASS, 1, request.checks, dtype=dtype_name(self._case.dtype), given=True)
            close = settled and models.error <= self._alike(models, executor)
            whole = vouched if close else self._whole(executor, request, known)
        if whole and settled and whole.status is Status.INCONCLUSIVE:
            whole = replace(whole, given=False)
        self.notes.append(f"end to end, the results are {percent(models.error)} off the reference's")
        resized = self._at_other_sizes(executor, request, known) if whole and whole.status is Status.PASS else []
        return self._counted(outcomes, [*filter(None, [whole]), *resized])

    def _counted(self, parts: list[Outcome], wholes: list[Outcome]) -> list[Outcome]:
        self._wholes = wholes
        if self.chart and wholes:
            self.chart.count(WHOLE, wholes[0])
        return [*wholes, *parts]

    def _whole(self, executor: Executor, request: Request, known: KnownFailures) -> Outcome:
        self._say("judging the whole model")
        return known.sift(self.evaluate(executor, request), request)[0]

    def _at_other_sizes(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        binding = executor.context.subject(self.source).binding
        if not (binding and binding.has_free_sizes):
            return []
        self._say("judging the whole model at other sizes")
        return locating.at_other_sizes(self, executor, request, known)

    def _alike(self, models: Models, executor: Executor) -> float:
        granted = grants(executor.context.settings.precision, "cpu")[0]
        return max(_ALIKE, _ALIKE_UNITS * max(models.rounding, granted.everywhere, granted.matmul))

    def _exact(self, models: Models, executor: Executor) -> list[Verdict]:
        assert models.matcher is not None
        settings = executor.context.settings
        links = aligning.aligned(models.matcher, models.known, self._alike(models, executor))
        self._say(f"judging {plural(len(links), 'part')} on the reference's inputs")
        judge = PartJudge(models.matcher, links, models.outputs, settings)
        verdicts = judge.forward()
        self._verdicts = judge.backward(verdicts) if self._backward else verdicts
        self._blame = causes.Blame(parts := [verdict.part for verdict in verdicts])
        self._weights = list(self._differing_weights(parts, judge.settings))
        self.notes[:0] = judge.weights.notes()
        if idle := [self._blame.in_reference(part).module or "the model itself" for part in judge.without_effect]:
            self.notes.append(f"a difference in {abridged(list(dict.fromkeys(idle[::-1])), 4)} reaches no output")
        if sum(bool(verdict.outcome.failure) for verdict in verdicts) > _MANY:
            self.notes.append("many parts differ; if the subject is lossy on purpose, give a budget (--budget)")
        return self._verdicts

    def _differing_weights(self, parts: list[Part], settings: Settings) -> Iterator[tuple[Verdict, str, str]]:
        """These count even if the given inputs never meet the elements that differ, as with an embedding."""
        shared = {
            (own, s.theirs): (part, s)
            for part in parts
            for own, found in part.shared.items()
            for s in found
            if s.differs
        }
        for (own, _), (part, sharing) in shared.items():
            ours, theirs = part.subject.graph, part.reference.graph
            subject, reference = (Segment(name, ["own_weight", "weight"]) for name in ("part", "reference"))
            subject.returns, reference.returns = Var(0), Var(1)
            call = Call(subject, reference, [ours.sources[own], part.given[own]])
            source, context, outcome = judging.judged(call, settings)
            names = theirs.weights.get(sharing.theirs, "constant"), ours.weights.get(own, "constant")
            yield Verdict(part, outcome, source, context), *names

    def _lossy(self, models: Models, executor: Executor) -> list[Verdict]:
        """Nothing but the whole has a limit, so the parts are only measured."""
        assert models.matcher is not None
        links = aligning.by_likeness(models.matcher, models.matcher.subject.values, _LOSSY) | models.known
        parts = PartJudge(models.matcher, links, models.outputs, executor.context.settings).parts()
        self._blame, self.layers = causes.Blame(parts), tuple(layers.layers_of(models.matcher, links))
        self._lossiest = sorted(parts, key=lambda part: -part.error)[:_ADD_MOST]
        most = [
            f"{self._blame.in_reference(p).module or 'the model itself'} ({percent(p.error)})" for p in self._lossiest
        ]
        self.notes.append(f"on the reference's inputs, these add the most error: {', '.join(most)}")
        for part in parts if self.chart else ():
            self._plot(Verdict(part, Outcome(Status.INCONCLUSIVE, reason="only the whole has a budget")))
        return []

    def _sifted(self, verdict: Verdict, known: KnownFailures) -> Outcome:
        outcome = known.excused(verdict.outcome, self._name(verdict.part))
        outcome = replace(outcome, dtype=dtype_name(verdict.part.got.dtype), given=False)
        if outcome.status is Status.KNOWN:
            self._verdicts = [other for other in self._verdicts if other is not verdict]
            self._weights = [other for other in self._weights if other[0] is not verdict]
        if self.chart:
            self.chart.count(self._name(verdict.part), outcome)
            self._plot(replace(verdict, outcome=outcome))
        return outcome

    def _name(self, part: Part) -> str:
        return operators(self._blame.theirs(part) or self._blame.ours(part))

    def _plot(self, verdict: Verdict) -> None:
        part, outcome = verdict.part, verdict.outcome
        assert self.chart is not None
        if outcome.status is None or (part.is_output and part.is_same):
            return
        own = part.subject.values[next(iter(part.ends))]
        expected = part.expected if len(part.ends) == 1 else part.matcher.expected(next(iter(part.ends.values())))
        errors = part.error, relative_error(own, expected) if own.shape == expected.shape else torch.inf
        added, so_far = (error if error < torch.inf else None for error in errors)
        remark = outcome.failure.mismatch.message if outcome.failure else outcome.reason
        where = *self._blame.in_reference(part), dtype_name(part.got.dtype)
        row = MeasuredCall(
            self._name(part), *where, outcome.status, added, remark, self._blame.in_subject(part).module, so_far
        )
        self.chart.path += (row,)

    def claims(self, triage: Triage, sample: FailureSample) -> list[FindingRecord]:
        self._say("writing the repros")
        findings = [*self._of_weights(triage), *self._of_parts(triage)]
        failures = [outcome.failure for outcome in self._wholes if outcome.failure]
        line = places.definition_of(triage.executor.context.subject(self.source).reference)
        if failures and failures[0] is self._wholes[0].failure and not findings:
            lossiest = self._lossiest[:1]
            finding = triage.finding(self.source, Cause(failures[0], _OVER if lossiest else _NO_PART, failures[:1]))
            finding = locating.placed(replace(finding, subject_module=""), "", line)
            findings = [self._placed(finding, part, None) for part in lossiest] or [finding]
        elif failures and not findings:
            findings = [
                locating.placed(c.record.finding, "", line) for c in triage.claims(failures) if c.record.finding
            ]
        return [FindingRecord(f.id, f.cases, f.severity, f, ()) for f in findings]

    def _finding(self, triage: Triage, verdict: Verdict, name: str) -> Finding:
        assert verdict.source and verdict.context and verdict.outcome.failure
        failure, executor = verdict.outcome.failure, InProcessExecutor(verdict.context)
        source, until = replace(verdict.source, label=name), triage.allowance.confirming
        finding = finding_for(Cause(failure, _HERE, [failure]), source, verdict.context, executor, triage.folder, until)
        binding = triage.executor.context.subject(self.source).binding
        return replace(finding, target=binding.file.runtime) if binding else finding

    def _of_weights(self, triage: Triage) -> Iterator[Finding]:
        for verdict, theirs, ours in self._weights:
            if verdict.outcome.failure:
                finding = self._finding(triage, verdict, "weight")
                diagnosis = f"some elements of its weight {ours} differ from the reference's {theirs}"
                finding = replace(finding, diagnosis=diagnosis, trigger="with any input that meets those elements")
                yield self._placed(replace(finding, call=f"{ours} in place of {theirs}"), verdict.part, None)

    def _of_parts(self, triage: Triage) -> list[Finding]:
        """One for each module and direction, those of weights first. Places with one cause share a repro."""
        failing = [verdict for verdict in self._verdicts if verdict.outcome.failure]
        first: dict[tuple[object, ...], Finding] = {}
        found: dict[tuple[object, ...], Finding] = {}
        with torch.no_grad():
            why = [None if _is_backward(verdict) else causes.explained(verdict.part) for verdict in failing]
        for verdict, explanation in sorted(
            zip(failing, why, strict=True), key=lambda pair: not (pair[1] and pair[1].of_weights)
        ):
            part, text = verdict.part, explanation and explanation.text
            assert verdict.outcome.failure is not None
            where = self._blame.in_reference(part, explanation).module, _is_backward(verdict)
            if where in found:
                found[where] = replace(found[where], cases=found[where].cases + 1)
                continue
            ours, name = self._blame.ours(part), self._name(part)
            cause = name, operators(ours), ours[-1].place.source, text, verdict.outcome.failure.mismatch.kind
            if cause not in first:
                first[cause] = self._finding(triage, verdict, name)
            theirs = operators(self._blame.theirs(part)) or "nothing"
            call = theirs if theirs == operators(ours) else f"{operators(ours)} in place of {theirs}"
            finding = replace(first[cause], diagnosis=text, call=call)
            found[where] = self._placed(finding, part, explanation)
        return list(found.values())

    def _placed(self, finding: Finding, part: Part, explanation: causes.Explanation | None) -> Finding:
        theirs, ours = self._blame.in_reference(part, explanation), self._blame.in_subject(part)
        key = hashlib.sha256(repr((finding.id, theirs.module, ours.module)).encode()).hexdigest()[:8]
        source = ours.source if ":" in ours.source else theirs.source
        return locating.placed(replace(finding, id=key, subject_module=ours.module), theirs.module, source)


def _is_backward(verdict: Verdict) -> bool:
    return verdict.outcome.failure is not None and verdict.outcome.failure.mismatch.check is Check.GRADIENT
