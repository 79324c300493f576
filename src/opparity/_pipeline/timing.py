"""Times a subject beside its reference, on one call that has just been judged."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._cases.generate import Generator, Space
from opparity._checks.reference import CallConvention, LiveReference, Rejected, run_reference, stage
from opparity._checks.runs import Run
from opparity._checks.subject import Subject
from opparity._core.errors import summary
from opparity._core.measurements import Timing
from opparity._core.vocabulary import Check, Status
from opparity._pipeline import plan
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source
from opparity._reference.oracles import engines_off
from opparity._repro import rendering
from opparity._targets.base import Batch

_ELEMENTS = 2**18
"""A generated call grows until one of its tensors is this large, so that the kernel outweighs Python."""
_VARIANTS = 6
_ROUND_SECONDS = 0.001
"""Short enough that some rounds are not interrupted, even on a busy machine."""
_LEAST_ROUNDS, _SECONDS = 5, 0.5
_UNSTEADY = 1.5
"""The median round over the best, beyond which the reader is warned."""

Work = Callable[[], object]


def measure(name: str, source: Source, status: Status, executor: Executor) -> Timing:
    """`status` is how the subject did in the run. Only one that passed is timed."""
    if status is not Status.PASS:
        return Timing(name, status)
    reason = "no ordinary call could be generated"
    try:
        for dtype, variant in executor.call(_choices, source, executor.context.settings.dtypes):
            if (case := executor.call(_case, source, dtype, variant)) is None:
                continue
            (outcome,) = executor.evaluate(Request(source, frozenset({Check.FORWARD}), (case,)))
            if outcome.failure:
                status = outcome.status or Status.FAIL
                return Timing(name, status, rendering.summary(case), note=outcome.failure.mismatch.message)
            if outcome.status is Status.PASS:
                return executor.call(_timed, name, source, case)
            reason = outcome.reason
    except WorkerLost as error:
        reason = str(error).splitlines()[0].replace("loading", "timing").rstrip(".")
    return Timing(name, status, note=f"not timed: {reason}")


def _choices(context: RunContext, source: Source, asked: Sequence[str] | None) -> list[tuple[torch.dtype | None, int]]:
    """Dtypes and variants of the call, in the order to try them, since a kernel may decline most."""
    if source.entry is None:
        return [(None, 0)]
    dtypes: Sequence[torch.dtype] = plan.supported_dtypes(source.entry)
    if asked:
        dtypes = [dtype for dtype in plan.dtypes_named(asked) if dtype in dtypes]
    usual_first = sorted(dtypes, key=lambda dtype: (dtype != torch.float32, dtype.itemsize != 2))
    return [(dtype, variant) for variant in range(_VARIANTS) for dtype in usual_first[:3]]


def _case(context: RunContext, source: Source, dtype: torch.dtype | None, variant: int) -> Case | None:
    subject = context.subject(source)
    if subject.op is None or dtype is None:
        return subject.case and context.target.variants(subject.case)[0]
    largest = None
    for case in _growing(context.generator(subject.op, Space((dtype,), layouts=False, modes=())), variant):
        try:
            seen = run_reference(subject, case, context.settings.device).eager.seen
        except Rejected:
            continue
        largest = case
        if any(isinstance(value, torch.Tensor) and value.numel() >= _ELEMENTS for value in seen.values()):
            break
    return largest


def _growing(generator: Generator, variant: int) -> Iterator[Case]:
    """Every axis doubles, until the operator's own bounds stop them all."""
    case = generator.simplest(0, variant)
    choices = dict(case.choices)
    yield case
    for power in range(2, _ELEMENTS.bit_length()):
        larger = generator.replay(choices | {key: 2**power for key in choices if key.startswith("size")})
        if larger.signature != case.signature:
            yield (case := larger)


def _timed(context: RunContext, name: str, source: Source, case: Case) -> Timing:
    subject, device = context.subject(source), context.settings.device
    context.allow(context.target.compile_seconds + 2 * (_LEAST_ROUNDS + 3) * (context.timeout or 0))
    try:
        reference = run_reference(subject, case, device)
        theirs, note = _reference_work(subject, reference, device)
        # Exporters run the example, which may change it.
        staged = functools.partial(stage, subject, subject.function, reference.case, reference.material)
        example, run = staged(CallConvention(device=device)), staged(CallConvention(device=device))
        ours = functools.partial(context.target.prepare(_batch(example)), *run.arguments)
        with subject.ambient(), contextlib.nullcontext() if context.settings.engines else engines_off():
            rounds = _alternating([ours, theirs], device)
    except Exception as error:
        return Timing(name, Status.PASS, rendering.summary(case), note=f"not timed: {summary(error)}")
    finally:
        subject.restore()
    subject_ns, reference_ns = (max(1, round(min(seconds) * 1e9)) for seconds in rounds)
    unsteady = any(statistics.median(seconds) > _UNSTEADY * min(seconds) for seconds in rounds)
    note = "; ".join(filter(None, [note, "the times were unsteady" if unsteady else ""]))
    return Timing(name, Status.PASS, rendering.summary(case), subject_ns, reference_ns, note)


def _batch(run: Run) -> Batch:
    return Batch([run.call], [run.arguments], [run.case])


def _reference_work(subject: Subject, reference: LiveReference, device: str) -> tuple[Work, str]:
    """On the subject's device where it runs there, and behind the same wrappers, so that the race is fair."""
    with contextlib.suppress(Exception):
        return _staged(subject, reference.case, CallConvention(device=device)), ""
    widened = "" if reference.convention.convert is None else " in float64"
    note = f"the reference ran on {reference.convention.device}{widened}"
    return _staged(subject, reference.case, reference.convention), note


def _staged(subject: Subject, case: Case, convention: CallConvention) -> Work:
    """Raises if the reference cannot be called this way."""
    if subject.op is None and not subject.own_reference:
        case = replace(case, state=dict(subject.reference_state))
    run = stage(subject, subject.reference, case, InputBuffers.of(case), convention)
    work = functools.partial(_batch(run).forward, *run.arguments)
    work()
    return work


def _alternating(works: Sequence[Work], device: str) -> list[tuple[float, ...]]:
    """For each, the seconds of a call in every round. They take turns, so that a change of load hits them alike."""

    def seconds(work: Work, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device != "cpu":
            # Reading a value back waits for the queue, on devices that have no `synchronize` too.
            torch.zeros(1, device=device).cpu()
        return (time.perf_counter() - start) / calls

    # The first call compiles, and fills caches.
    calls = [max(1, int(_ROUND_SECONDS / min(seconds(work, 1), seconds(work, 1)))) for work in works]
    rounds: list[list[float]] = []
    end = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append(list(map(seconds, works, calls)))
    return list(zip(*rounds, strict=True))
