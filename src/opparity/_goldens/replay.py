"""A golden as a suite: its stored cases, fitted to the target and judged against the stored evidence."""

import contextlib
import multiprocessing
import random
import re
import resource
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opparity._cases.case import Case, dtype_name
from opparity._cases.choosers import Chooser
from opparity._cases.generate import Space
from opparity._cases.values import extreme, values_of
from opparity._checks.outcome import Outcome
from opparity._checks.runner import Watch
from opparity._core.errors import UsageError
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Status
from opparity._explain import edits
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger
from opparity._explain.shrink_cache import Evaluate
from opparity._goldens import calls, folder, judging
from opparity._goldens.examples import Example
from opparity._goldens.folder import Damaged, Files, Loaded
from opparity._pipeline import plan
from opparity._pipeline.batches import filed
from opparity._pipeline.context import Job, Request, RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.failures import FailureSample
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.plan import Plan
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Suite
from opparity._pipeline.triage import Triage
from opparity._store.records import FindingRecord

_CASES_IN_A_JOB, _BYTES_IN_A_JOB = 200, 256 * 2**20
_SPARE_BYTES, _COPIES = 4 * 2**30, 100
_GIVEN_LIMIT = resource.getrlimit(resource.RLIMIT_DATA)


@dataclass(frozen=True)
class _Stored:
    case: Case
    """As the target gets it."""
    example: Example
    adapted: bool
    """Whether it has lost its strides, form or backward pass. What it does to its inputs then cannot be compared."""


@dataclass
class Replay(Suite):
    stem: str = ""
    files: Files = field(default_factory=dict)
    obstacle: Damaged | str | None = None
    """Why it cannot be replayed."""
    cases: int = 0
    checksum: str = ""
    origin: str = ""
    only_errors: bool = False
    """Whether it was recorded for the errors check alone."""
    shrinks = merges = False

    def __post_init__(self) -> None:
        self._stored: dict[Hashable, _Stored] = {}
        self._left_out: list[Outcome] = []
        self._passed: list[list[str]] = []

    def plan(self, executor: Executor, until: float | None) -> Plan:
        checks = plan.checks_for(executor.context.settings, executor.context.target) & judging.CHECKS
        if self.obstacle is None:
            try:
                self._choose(folder.load(self.stem, self.files), checks, executor)
            except Damaged as damage:
                self.obstacle = damage
        if isinstance(self.obstacle, Damaged):
            self._left_out = [Outcome(Status.ERROR, reason="its golden is damaged")]
        elif self.obstacle:
            self._left_out = [Outcome(Status.UNSUPPORTED, reason=self.obstacle)] * self.cases
        cases = tuple(stored.case for stored in self._stored.values())
        notes = (str(self.obstacle),) if self.obstacle else ()
        return Plan(checks, cases=cases, budget=len(cases) + len(self._left_out), notes=notes)

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        outcomes = super().search(executor, request, known)
        if any(outcome.failure for outcome in outcomes):
            pairs = zip(self._stored.values(), outcomes, strict=True)
            self._passed = [_traits(stored.case) for stored, outcome in pairs if outcome.status is Status.PASS]
        return [*outcomes, *self._left_out]

    def evaluate(self, executor: Executor, request: Request) -> list[Outcome]:
        keys = list(map(_key, executor.context.cases(request)))
        outcomes: dict[Hashable, Outcome] = {}
        for part in _parts([self._stored[key] for key in keys if key in self._stored]):
            checks = request.checks - {Check.MUTATION} if part[0].adapted else request.checks
            cases = tuple(stored.case for stored in part)
            job = _ReplayJob(self.source, checks, cases, scope=request.scope, stored=tuple(part))
            outcomes |= zip(map(_key, cases), executor.evaluate(job), strict=True)
        return [outcomes.get(key, Outcome(None, reason="it is not stored")) for key in keys]

    def claims(self, triage: Triage, sample: FailureSample) -> list[FindingRecord]:
        claims = super().claims(triage, sample)
        # A folder may hold more goldens than fit in memory.
        self._stored.clear()
        return claims

    def presented(self, source: Source, cause: Cause, evaluate: Evaluate) -> tuple[Source, Cause]:
        """Stored cases cannot be shrunk, so the trigger comes from comparing them with each other."""
        trigger = _trigger([_traits(member.case) for member in cause.members], self._passed)
        if cause.failure.company:
            trigger = f"compiled in one graph with other calls; {trigger}"
        return source, replace(cause, trigger=Trigger(otherwise=trigger))

    def _choose(self, loaded: Loaded, checks: frozenset[Check], executor: Executor) -> None:
        """Fits each stored case to the target. What the user's own flags leave out is not a case."""
        context, op = executor.context, self.source.entry
        settings, space = context.settings, plan.space_for(self.source, checks, context)
        dtypes = plan.dtypes_named(settings.dtypes) if settings.dtypes and op else None
        declined = Status.UNSUPPORTED if settings.checks is None or settings.checks >= judging.CHECKS else None
        if op is None:
            self._verify_arguments(loaded, executor)
        for example in loaded.examples:
            case = example.case
            if dtypes and case.dtype is not None and case.dtype not in dtypes:
                continue
            fit = "the catalog does not have this form" if op and case.form not in op.forms else fitted(case, space)
            if isinstance(fit, str):
                self._left_out.append(filed(Outcome(declined, case.digest, reason=fit), case))
                continue
            placed = fit if fit.invalid else context.target.place(Chooser({}, random.Random(case.seed)), fit)
            # Of a subject file's cases, the one that is measured is the user's own call.
            placed = replace(placed, given=op is None and case.measure)
            # A file's variants may differ in nothing but what the target does not take.
            self._stored.setdefault(_key(placed), _Stored(placed, example, adapted=fit is not case))

    def _verify_arguments(self, loaded: Loaded, executor: Executor) -> None:
        objects, texts = executor.call(calls.arguments_of, self.source)
        if objects != loaded.golden.objects:
            before, now = (", ".join(kinds) or "none" for kinds in (loaded.golden.objects, objects))
            cause = f"its arguments that are not data were {before}, and are now {now}"
        elif others := [text for example in loaded.examples for text in calls.texts_in(example.case) - texts]:
            cause = f"the golden would pass it the text {others[0]!r:.80}, which make_inputs() does not"
        else:
            return
        advice = "Restore that argument, or record it again."
        raise UsageError(f"{self.source.name} does not fit its golden: {cause}. {advice}")


def fitted(case: Case, space: Space) -> Case | str:
    """The case without whatever `check` would not generate in this space, or why nothing is left of it."""
    if case.invalid is not None:
        return case if space.invalid else "an invalid call needs the errors check"
    if case.backward is not None and case.backward.mode not in space.modes:
        case = replace(edits.without_backward(case), producer=None)
    if case.form not in space.forms or (case.out_layout != "contiguous" and (space.producers or not space.layouts)):
        kwargs = {name: value for name, value in case.kwargs.items() if name != "out"}
        case = replace(case, form="function", kwargs=kwargs, out_layout="contiguous")
    if case.strided and not space.layouts:
        case = case.map(lambda _, tensor: tensor if tensor.given else tensor.laid_out("contiguous"))
    return case if space.plain or case.strided or case.backward else "none of the checks applies to it"


def _key(case: Case) -> Hashable:
    """Tells a golden's cases apart, also after they have been to a worker and back."""
    return case.signature, case.backward, case.seed, tuple(tensor.values for tensor in case.tensors.values())


def _parts(cases: Sequence[_Stored]) -> Iterator[list[_Stored]]:
    """Jobs of a bounded size, in each of which all cases are adapted or none."""
    for adapted in (False, True):
        part: list[_Stored] = []
        for stored in (stored for stored in cases if stored.adapted is adapted):
            if len(part) >= _CASES_IN_A_JOB or sum(other.example.size for other in part) > _BYTES_IN_A_JOB:
                yield part
                part = []
            part.append(stored)
        if part:
            yield part


@dataclass(frozen=True)
class _ReplayJob(Job):
    stored: tuple[_Stored, ...] = ()
    """What is stored for each item. Items and their cases stay the same objects on the way to a worker."""

    def perform(self, context: RunContext, watch: Watch | None) -> list[Outcome]:
        subject, by_case = context.subject(self.source), {id(stored.case): stored for stored in self.stored}
        chosen = [by_case[id(item)] for item in self.items]
        if subject.op:
            limit_memory(sum(stored.example.size for stored in chosen))
        outcomes = judging.evaluate(context, subject, [(s.case, s.example) for s in chosen], self.checks, watch)
        for position, stored in enumerate(chosen):
            if stored.adapted and outcomes[position].failure and self._is_another_call(stored, context):
                reason = "its result depends on strides, a form or a backward pass that the target is not given"
                outcomes[position] = Outcome(Status.UNSUPPORTED, stored.case.digest, reason=reason)
        return [filed(outcome, stored.case) for outcome, stored in zip(outcomes, chosen, strict=True)]

    def _is_another_call(self, stored: _Stored, context: RunContext) -> bool:
        """Whether adapting the case changed what eager itself returns, as it does for `as_strided`."""
        subject = context.subject(self.source)
        pairs = [(replace(stored.case, placement={}), stored.example), (stored.example.case, stored.example)]
        eager, reference = RunContext(Settings()), replace(subject, function=subject.reference)
        adapted, original = judging.evaluate(eager, reference, pairs, self.checks | {Check.FORWARD}, None)
        return adapted.failure is not None and original.failure is None


def limit_memory(stored: int) -> None:
    """Leaves a worker room to judge `stored` bytes and no more, since a stored argument can ask for any amount.

    The limit passes to the repros that the worker runs. It is on data and not on address space, of which accelerators
    reserve terabytes.
    """
    if multiprocessing.parent_process() is None:
        return
    with contextlib.suppress(OSError, ValueError):
        soft, hard = _GIVEN_LIMIT
        if used := re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text()):
            most = int(used[1]) * 1024 + _SPARE_BYTES + min(_COPIES * stored, _SPARE_BYTES)
            soft = most if soft == resource.RLIM_INFINITY else min(soft, most)
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _trigger(failed: Sequence[list[str]], passed: Sequence[list[str]]) -> str:
    if not passed:
        return "no stored case passes"
    common = [trait for trait in failed[0] if all(trait in other for other in failed)]
    telling = [trait for trait in common if not all(trait in other for other in passed)]
    if not telling:
        return f"not known: {len(passed)} other stored cases pass, and nothing sets the failing ones apart"
    alike = sum(set(telling) <= set(other) for other in passed)
    return f"every failing case has: {', '.join(telling)}; {alike} of the {len(passed)} passing cases do too"


def _traits(case: Case) -> list[str]:
    tensors = case.arguments
    present = {
        dtype_name(case.dtype): case.dtype is not None,
        "an invalid call": case.invalid is not None,
        f"the {case.form} form": case.form != "function",
        "a backward pass": case.backward is not None,
        "an empty tensor": any(not tensor.numel for tensor in tensors.values()),
        "extreme values": any(extreme(values_of(tensor)) for tensor in tensors.values()),
    }
    present |= {f"{name} not contiguous": tensor.layout != "contiguous" for name, tensor in tensors.items()}
    present |= {f"{name} at an offset": tensor.geometry.offset > 0 for name, tensor in tensors.items()}
    present |= {f"{n}={v!r}" if isinstance(v, bool | str) else f"{n} given": True for n, v in case.kwargs.items()}
    return [trait for trait, holds in present.items() if holds]
