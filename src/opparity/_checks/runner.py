"""Runs cases on the reference and on the target, in batches where the target takes them."""

import contextlib
import functools
import gc
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from opparity import _torch_private as private
from opparity._aten.precision import AllowedPrecision, grants, unit
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, outline
from opparity._cases.observation import as_tensor
from opparity._cases.transforms import check_of, untransformed
from opparity._checks import batching, conventions, errors
from opparity._checks.assess import assess, failed, first_mismatch
from opparity._checks.graph import Graph, takes_scalars
from opparity._checks.outcome import Mismatch, Outcome
from opparity._checks.pending import Pending, References, Refusal, out_of_scope, overloads_of, writes_to_overlap
from opparity._checks.reference import LiveReference, Rejected
from opparity._checks.runs import Run
from opparity._checks.severity import Retry
from opparity._checks.subject import Subject
from opparity._checks.trial import Reference, Trial
from opparity._core.errors import out_of_memory, summary
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Convention, Status
from opparity._reference.oracles import engines_off
from opparity._targets.base import Died, Target, Unsupported
from opparity._targets.eager import is_eager, is_plain_eager

Phase = Literal["reference", "compile", "subject", "judge", "fatal"]
Watch = Callable[[Phase, Sequence[int]], None]
"""Told what is about to run, by position in the request, so that a crash can be pinned on it.

`fatal` is a subject that may corrupt memory. Nothing that the process does afterwards can be trusted.
"""
_GRAPHS_KEPT = 8
_RERUNS = {Check.RNG, Check.REPEAT}
"""The checks that run the subject again on the values of its graph."""
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class Runner:
    def __init__(self, target: Target, settings: Settings, references: References | None = None) -> None:
        self._target, self._settings, self._references = target, settings, references or References()
        self._grants, self.notes = grants(settings.precision, settings.device)
        self._conventions = conventions.in_force(target, settings)
        self.notes += conventions.notes(self._conventions)
        self._own_notes: list[str] = []
        self._graphs: OrderedDict[tuple[Any, ...], Graph] = OrderedDict()
        self._watch: Watch = lambda phase, positions: None

    def is_plain_eager(self, subject: Subject, case: Case) -> bool:
        return _is_own_reference(self._target, subject, case) and self._references.live

    def evaluate(
        self, subject: Subject, cases: Sequence[Case], checks: frozenset[Check], watch: Watch | None = None
    ) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        reached: dict[int, frozenset[str]] = {}
        groups: dict[tuple[Any, ...], list[list[Pending]]] = defaultdict(list)
        with self.surroundings(subject, watch):
            last = [_or_error(functools.partial(_is_fatal, subject, case)) is True for case in cases]
            for position, case in sorted(enumerate(cases), key=lambda pair: last[pair[0]]):
                started = _or_error(functools.partial(self._start, subject, case, position))
                if self._settings.coverage and isinstance(started, Pending):
                    reached[position] = overloads_of(started.reference)
                if isinstance(started, Refusal):
                    outcomes[position] = _or_error(functools.partial(self._refuses_too, subject, started, position))
                elif isinstance(started, Outcome):
                    outcomes[position] = started
                elif is_eager(self._target) and not case.history:
                    outcomes |= self._run_batch([[started]], checks)
                elif group := next(filter(started.may_follow, groups[started.graph_key]), None):
                    group.append(started)
                else:
                    groups[started.graph_key].append([started])
            every = [group for alike in groups.values() for group in alike]
            for batch in batching.batches(every, self._target, self._graphs):
                outcomes |= self._run_batch(batch, checks)
        outcomes |= {position: replace(outcomes[position], overloads=names) for position, names in reached.items()}
        return [self._plainly(subject, outcomes[position], position, watch) for position in range(len(cases))]

    def _plainly(self, subject: Subject, outcome: Outcome, position: int, watch: Watch | None) -> Outcome:
        """A call that fails without its transform too is reported without it."""
        if outcome.failure is None or outcome.failure.case.transform is None:
            return outcome
        plain = untransformed(outcome.failure.case)
        told = watch and (lambda phase, positions: watch(phase, [position] * len(positions)))
        (other,) = self.evaluate(subject, [plain], frozenset({Check.FORWARD, Check.GRADIENT}), told)
        return other if other.failure else outcome

    def on_references(
        self, subject: Subject, cases: Sequence[Case], use: Callable[[Pending | Refusal], Outcome], watch: Watch | None
    ) -> list[Outcome]:
        """Runs the reference alone on each case, and hands what it made of it to `use`."""

        def one(position: int, case: Case) -> Outcome:
            started = self._start(subject, case, position, judging=False)
            return started if isinstance(started, Outcome) else use(started)

        with self.surroundings(subject, watch):
            return [_or_error(functools.partial(one, *numbered)) for numbered in enumerate(cases)]

    @contextlib.contextmanager
    def surroundings(self, subject: Subject, watch: Watch | None = None) -> Iterator[None]:
        """What holds whenever either side is called."""
        self._watch = watch or self._watch
        with subject.ambient():
            self._grants, notes = grants(self._settings.precision, self._settings.device)
        self._own_notes = [note for note in notes if note not in self.notes]
        engines = contextlib.nullcontext() if self._settings.engines else engines_off()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # Backward stays in this thread, where a debugger can follow it.
            torch.autograd.set_multithreading_enabled(False),
            errors.fallbacks_raised(self._settings.device),
            _fewer_collections(),
            private.silent_vmap_fallback(),
            engines,
        ):
            yield

    def _start(self, subject: Subject, case: Case, position: int, judging: bool = True) -> Outcome | Pending | Refusal:
        """Without `judging`, the reference is not on trial even where it is the subject."""
        if reason := out_of_scope(subject, case) or (subject.op and conventions.rules_out(case, self._conventions)):
            return Outcome(Status.UNSUPPORTED, case.digest, reason=reason)
        if Convention.FLUSHED_SUBNORMALS in self._conventions and not case.given:
            case = conventions.without_subnormals(case)
        numbers = not takes_scalars(subject, self._target)
        if case.history and outline(case, numbers) != outline(case.origin, numbers):
            return Outcome(None, reason="it does not fit the artefact of its earlier calls")
        fatal, plain = _is_fatal(subject, case), judging and self.is_plain_eager(subject, case)
        if fatal and not (plain and self._target.timeout is not None):
            return Outcome(None, reason="it would crash the reference")
        self._watch("fatal" if fatal else "subject" if plain else "reference", [position])
        try:
            reference = self._references.run(subject, case, self._settings.device)
        except Rejected as rejected:
            error = rejected.__cause__ or rejected
            if out_of_memory(error) and case.invalid is None:
                return Outcome(Status.INCONCLUSIVE, case.digest, reason="the reference ran out of memory")
            if case.invalid is None or not errors.is_refusal(case, error):
                return Outcome(None, reason=f"the reference raises {summary(error)}")
            return Refusal(case, error)
        if case.invalid is not None:
            return Outcome(None, reason="the reference accepts it")
        if writes_to_overlap(reference):
            return Outcome(None, reason="it writes to elements that overlap")
        if reference.case is not case and (reason := out_of_scope(subject, reference.case)):
            return Outcome(Status.UNSUPPORTED, case.digest, reason=reason)
        if case.backward is not None and subject.user_reference and not reference.differentiable:
            return self._start(subject.against_itself(), case, position, judging)
        return Pending(position, case, subject, reference)

    def _refuses_too(self, subject: Subject, refusal: Refusal, position: int) -> Outcome:
        case, rejection = refusal.case, refusal.error
        if self._target.timeout is None and errors.may_break_device(subject, case, self._settings.device):
            return Outcome(None, reason="rejecting it may leave the device unusable, so it needs a worker")
        self._watch("compile", [position])
        try:
            material = InputBuffers.of(case)
            Graph(self._target, [(subject, case, material)]).run([material], [{}], case.seed)
        except Exception as error:
            other = not isinstance(error, type(rejection) | Unsupported)
            notes = ("some invalid calls raise another type of exception than in the reference",) if other else ()
            return Outcome(Status.PASS, case.digest, frozenset({Check.ERRORS}), notes=notes)
        return failed(errors.accepted(case, rejection), case)

    def _run_batch(self, groups: list[list[Pending]], checks: frozenset[Check]) -> dict[int, Outcome]:
        """Each round runs the graph on the next case of every group."""
        outcomes: dict[int, Outcome] = {}
        graph: Graph | None = None
        errors_met = 0
        for turn in range(max(map(len, groups))):
            members = [group[min(turn, len(group) - 1)] for group in groups]
            due = [member.position not in outcomes for member in members]
            try:
                self._watch("subject" if graph else "compile", [member.position for member in members])
                if len(members) == 1 and self.is_plain_eager(members[0].subject, members[0].asked):
                    runs = [members[0].reference.eager]
                else:
                    graph = graph or self._graph(members)
                    runs = self._run_graph(graph, members)
            except Exception as error:
                left = [[member for member in group if member.position not in outcomes] for group in groups]
                if len(groups) > 1:
                    for part in batching.parts(left, error):
                        outcomes |= self._run_batch(part, checks)
                    return outcomes
                errors_met += 1
                hopeless = batching.hopeless(error, errors_met, turn, graph is not None, [*members, *left[0]])
                affected = left[0] if hopeless else members
                retry = None if hopeless else self._retry(graph, members, 0, checks)
                outcomes |= {m.position: self._raised(m, error, checks, retry) for m in affected}
                outcomes |= self._bare_passes(
                    [m for m in affected if outcomes[m.position].status is Status.FAIL], checks
                )
                if hopeless:
                    break
                continue
            for index, (member, run) in enumerate(zip(members, runs, strict=True)):
                if due[index]:
                    self._watch("judge", [member.position])
                    outcomes[member.position] = _or_error(
                        functools.partial(self._assess, graph, members, index, run, checks)
                    )
        return outcomes

    def _bare_passes(self, raising: Sequence[Pending], checks: frozenset[Check]) -> dict[int, Outcome]:
        """The calls that read an operator's result run on the target too. Their errors are not the operator's."""
        group = []
        for member in raising:
            if (op := member.subject.op) is not None and op.defined_part is not None:
                bare = replace(member.subject, op=replace(op, defined_part=None))
                started = _or_error(functools.partial(self._start, bare, member.asked, member.position))
                if isinstance(started, Pending) and _returns_tensors(started.reference):
                    group.append(started)
        outcomes = self._run_batch([group], checks) if group else {}
        return {position: outcome for position, outcome in outcomes.items() if outcome.status is Status.PASS}

    def _graph(self, members: Sequence[Pending]) -> Graph:
        """Single graphs are kept for a while, since shrinking tries many values on one signature."""
        kept = len(members) == 1 and not is_eager(self._target) and not members[0].asked.history
        key = members[0].graph_key if kept else None
        if key is not None and key in self._graphs:
            return self._graphs[key]
        graph = Graph(self._target, [(m.subject, m.reference.case, m.reference.material) for m in members])
        if key is not None:
            self._graphs[key] = graph
            if len(self._graphs) > _GRAPHS_KEPT:
                self._graphs.popitem(last=False)
        return graph

    def _run_graph(
        self,
        graph: Graph,
        members: Sequence[Pending],
        seed: int | None = None,
        swap: dict[int, InputBuffers] | None = None,
    ) -> list[Run]:
        references = [member.reference for member in members]
        materials = [(swap or {}).get(index) or reference.material for index, reference in enumerate(references)]
        cotangents = [reference.cotangents.fresh(self._target.device) for reference in references]
        cases = [reference.case for reference in references]
        return graph.run(materials, cotangents, cases[0].seed if seed is None else seed, cases)

    def _again(
        self, graph: Graph | None, members: Sequence[Pending], index: int
    ) -> Callable[[int, InputBuffers | None], Run]:
        def again(seed: int, material: InputBuffers | None) -> Run:
            nonlocal graph
            self._watch("subject", [other.position for other in members])
            graph = graph or self._graph(members)
            return self._run_graph(graph, members, seed, {index: material} if material else None)[index]

        return again

    def _trial(self, graph: Graph | None, members: Sequence[Pending], index: int, run: Run) -> Trial:
        member, again = members[index], self._again(graph, members, index)
        grants = _under_autocast(self._grants, member, self._target)
        setting = self._target, self._settings, grants, self.is_plain_eager(member.subject, member.asked)
        return Trial(
            member.subject,
            member.reference,
            self._references.as_compared(run),
            again,
            *setting,
            self._references.evidence,
        )

    def _assess(
        self, graph: Graph | None, members: Sequence[Pending], index: int, run: Run, checks: frozenset[Check]
    ) -> Outcome:
        company = tuple(other.reference.case for other in members if other is not members[index])
        trial, retry = self._trial(graph, members, index, run), self._retry(graph, members, index, checks)
        outcome = assess(trial, members[index].asked, checks, company, retry)
        at_ties = Convention.GRADIENTS_AT_TIES in self._conventions and retry is not None
        if at_ties and outcome.failure and outcome.failure.mismatch.symptom == "gradient value":
            outcome = conventions.unless_at_a_tie(outcome, retry)  # type: ignore[arg-type]
        return replace(outcome, notes=(*self._own_notes, *outcome.notes)) if self._own_notes else outcome

    def _retry(
        self, graph: Graph | None, members: Sequence[Pending], index: int, checks: frozenset[Check]
    ) -> Retry | None:
        """Judges other values in the same graph. A replay on plain eager has no reference for them but the subject."""
        member = members[index]
        plain = _is_own_reference(self._target, member.subject, member.asked)

        def retry(case: Case) -> Mismatch | None:
            self._watch("subject" if plain else "reference", [member.position])
            try:
                reference = LiveReference(member.subject, case, member.reference.convention)
            except Exception:
                return None
            try:
                run = reference.eager if plain else self._again(graph, members, index)(case.seed, reference.material)
            except Exception as error:
                return errors.raised(case, error, checks)
            self._watch("judge", [member.position])
            return first_mismatch(
                self._trial(graph, members, index, run).on_other_values(reference, run), checks - _RERUNS
            )

        return None if plain and not self._references.live else retry

    def _raised(self, member: Pending, error: Exception, checks: frozenset[Check], retry: Retry | None) -> Outcome:
        case = member.reference.case
        if isinstance(death := errors.cause_of(error), Died):
            status = Status.TIMEOUT if death.timed_out else Status.CRASH
            mismatch = errors.died(case, status, str(death), death.said)
            return failed(mismatch, member.asked, member.reference, status=status)
        reason = errors.refused(case, error) or errors.declined(
            error, (*self._target.refusals, *self._settings.refusals)
        )
        if reason is None and member.subject.op is None and "to be on the same device" in str(error):
            reason = "it uses tensors that are not its inputs and are on another device; pass them in, or use a module"
        if reason is not None:
            wanted = frozenset({Check(check_of(case.transform))} if case.transform else ())
            return Outcome(Status.UNSUPPORTED, case.digest, reason=reason, doubted=wanted)
        if doubt := errors.doubt_about(error, member.reference.values):
            return Outcome(Status.INCONCLUSIVE, case.digest, reason=doubt)
        return failed(errors.raised(case, error, checks), member.asked, member.reference, retry=retry)


def _is_own_reference(target: Target, subject: Subject, case: Case) -> bool:
    """Whether the two sides would make the very same run."""
    looped = case.transform is not None and case.transform.kind == "vmap"
    return is_plain_eager(target) and subject.own_reference and not looped


def _under_autocast(allowed: AllowedPrecision, member: Pending, target: Target) -> AllowedPrecision:
    """Other code than the reference's, or another device, has other steps in half precision."""
    transform = member.asked.transform
    if not (transform and transform.dtype) or (
        member.subject.reference is member.subject.function and target.device == "cpu"
    ):
        return allowed
    return replace(allowed, everywhere=max(allowed.everywhere, unit(transform.dtype)))


def _is_fatal(subject: Subject, case: Case) -> bool:
    return subject.op is not None and subject.op.fatal is not None and bool(subject.op.fatal(case))


def _returns_tensors(reference: Reference) -> bool:
    """An optimiser's constructor does not, and does none of the work."""
    return any(as_tensor(value) is not None for value in reference.eager.of_kind("output").values())


def _or_error(work: Callable[[], Any]) -> Any:
    """Our own faults become a status, so that one cannot end a run or pass for a finding."""
    try:
        return work()
    except Exception as error:
        if out_of_memory(error):
            return Outcome(Status.INCONCLUSIVE, reason="opparity ran out of memory while judging it")
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "opparity" in frame.filename]
        where = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
        return Outcome(Status.ERROR, reason=f"opparity failed{where}: {summary(error)}")


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """A full collection walks the million objects that PyTorch's compilers keep, and tracing sets off many."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
