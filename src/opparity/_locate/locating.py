"""The three stages of `locate`: the whole model, each operator, and then subgraphs."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from opparity._cases import given
from opparity._cases.case import Case
from opparity._checks.outcome import Failure, Outcome
from opparity._core.errors import UsageError, summary
from opparity._core.result import Finding, Result
from opparity._core.vocabulary import Check, Status
from opparity._explain import edits
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger
from opparity._locate import fusions, operators, places
from opparity._locate.chart import WHOLE, Chart
from opparity._locate.examiner import Examiner
from opparity._locate.parts import Part
from opparity._locate.recording import record
from opparity._locate.trace import Operation, Trace
from opparity._pipeline.batches import result_of
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.findings import ReproFolder
from opparity._pipeline.sources import Source

Progress = Callable[[str], None]
_OPTIONS_OF_A_WHOLE = ("plan", "placements")
_NO_PART = "the whole model fails, but no operator or subgraph of it does when it is run on its own"


def locate(
    source: Source,
    context: RunContext,
    executor: Executor,
    folder: ReproFolder,
    backward: bool,
    say: Progress = lambda _: None,
    chart: Chart | None = None,
) -> Result:
    """A `chart` is filled in for a report, at the cost of running the operators again."""
    subject, target = context.subject(source), context.target
    if backward and Check.GRADIENT not in target.checks:
        raise UsageError(f"The {context.settings.target} target computes no gradients, so it has no backward pass.")
    if tied := [name for name in _OPTIONS_OF_A_WHOLE if target.options.get(name) is not None]:
        raise UsageError(
            f"The target option {tied[0]} names the model's own tensors, so it cannot apply to the model's parts. "
            "Leave it out to try every placement of each operator, or use check."
        )
    assert subject.case is not None
    case = _whole(subject.case, backward)
    try:
        trace, notes = record(subject, case)
    except Exception as error:
        raise UsageError(
            f"{source.name} does not run in eager on the CPU: {summary(error.__cause__ or error)}"
        ) from error
    checks = frozenset({Check.FORWARD, *[Check.GRADIENT] * backward})
    examiner = Examiner(context, executor, folder, checks | (target.checks & {Check.MUTATION}))

    say("judging the whole model")
    (whole,) = examiner.judge(source, [replace(case, measure=True)])
    examiner.forget_graphs()
    if not (whole.failure and whole.failure.mismatch.check is Check.MUTATION):
        # Alone, a call may hand back its operand where the model never notices.
        examiner.checks = checks

    say(f"judging {len(trace.operations)} operator calls on their own")
    outcomes = operators.judge_each(trace, examiner)
    faulty = _by_operator(outcomes)

    search = fusions.Search(trace, examiner)
    if (target.fuses and whole.status is not Status.PASS) or (whole.failure and not faulty):
        say("searching for subgraphs that fail")
        sound = [op for op, outcome in outcomes.items() if outcome.status in (Status.PASS, Status.INCONCLUSIVE)]
        search.run(sound, too_deep=whole.status is Status.INCONCLUSIVE)

    findings: list[tuple[int, Finding]] = []
    for failures in (*faulty, *search.found):
        say(f"shrinking {_name(next(iter(failures)))}")
        findings += _findings(examiner, failures)
    if whole.failure and not findings:
        cause = Cause(whole.failure, Trigger(otherwise=_NO_PART), [whole.failure])
        findings = [(0, _placed(examiner.report(cause, source), "", places.definition_of(subject.function)))]
    if chart:
        say("measuring the error of each operator")
        chart.count(WHOLE, whole)
        chart.measure(trace, outcomes, executor)
    notes = [_verdict(whole, bool(findings)), *notes, *_on_the_target(outcomes), *_unchecked(trace), *search.notes]
    return _result(examiner, whole, outcomes, [f for _, f in sorted(findings, key=lambda pair: pair[0])], notes)


def _whole(case: Case, backward: bool) -> Case:
    whole = next(given.gradient_variants(case, ()), None) if backward else edits.without_backward(case)
    if whole is None:
        raise UsageError(f"{case.op} has no backward pass: no input is floating-point, and no parameter is trained.")
    return whole


def _by_operator(outcomes: Mapping[Operation, Outcome]) -> list[dict[Part, Failure]]:
    groups: dict[str, dict[Part, Failure]] = {}
    for operation, outcome in outcomes.items():
        if outcome.failure:
            groups.setdefault(operation.name, {})[operation,] = outcome.failure
    return list(groups.values())


def _name(part: Part) -> str:
    return " + ".join(operation.name for operation in part)


def _findings(examiner: Examiner, failures: Mapping[Part, Failure]) -> Iterator[tuple[int, Finding]]:
    """One for each place, with its position in the model. The places of one cause share its repro."""
    failing = list(failures)
    for finding, members in examiner.explain(_name(failing[0]), list(failures.values())):
        by_place: dict[tuple[places.Place, ...], list[Part]] = {}
        for member in sorted(members):
            by_place.setdefault(tuple(operation.place for operation in failing[member]), []).append(failing[member])
        earlier: Counter[str] = Counter()
        for spots, (part, *again) in by_place.items():
            module = places.common_module([spot.module for spot in spots])
            identity = hashlib.sha256(repr((finding.id, module, earlier[module])).encode()).hexdigest()[:8]
            earlier[module] += 1
            own = replace(finding, id=identity, cases=1 + len(again), message=finding.message + _members(part))
            yield part[0].index, _placed(own, module, spots[0].source)


def _members(part: Part) -> str:
    if len(part) == 1:
        return ""
    listed = [f"{operation.name} in {operation.place.module or 'the model itself'}" for operation in part]
    return f"; each passes alone: {', '.join(listed)}"


def _placed(finding: Finding, module: str, source: str) -> Finding:
    direction = "backward" if finding.check is Check.GRADIENT else "forward"
    return replace(finding, module=module, source=source, direction=direction)


def _verdict(whole: Outcome, found: bool) -> str:
    if whole.failure:
        return f"end to end, the difference is a bug and not rounding: {whole.failure.mismatch.message}"
    if whole.status is Status.PASS:
        hidden = ", so on these inputs the faults that were found do not show in the results"
        return f"end to end, any difference from eager is within rounding{hidden * found}"
    return f"end to end there is no verdict, so the parts decide: {whole.reason}"


def _on_the_target(outcomes: Mapping[Operation, Outcome]) -> list[str]:
    for operation, outcome in outcomes.items():
        if outcome.failure and re.search(r"got (nan|-?inf), expected -?\d", outcome.failure.mismatch.message):
            return [f"on the target, non-finite values first appear at {operation.name} in {operation.place}"]
    return []


def _unchecked(trace: Trace) -> list[str]:
    names = sorted({op.name for op in trace.operations if op.step is None and op.reads and "empty" not in op.name})
    return [f"not judged on their own, because a case cannot hold them: {', '.join(names)}"] * bool(names)


def _result(
    examiner: Examiner,
    whole: Outcome,
    outcomes: Mapping[Operation, Outcome],
    found: Sequence[Finding],
    notes: list[str],
) -> Result:
    tally, context = examiner.tally, examiner.context
    for outcome in (whole, *outcomes.values()):
        tally.add(outcome)
    result = result_of({"model": tally}, found, context.settings, [*notes, *context.runner.notes])
    # The parts cannot vouch for a model that the target declines because of one of them.
    declined = whole.status is Status.UNSUPPORTED and tally.counts[Status.UNSUPPORTED] > 1
    return replace(result, status=Status.UNSUPPORTED) if result.ok and declined else result
