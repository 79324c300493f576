"""Which cases a golden gets, and the work of recording a list of subjects."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata

import torch
from msgspec import structs

from opparity._cases.case import Case, Tensor
from opparity._cases.generate import MOST_ELEMENTS, Key
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Check, Status
from opparity._goldens import arrays, calls, schema
from opparity._goldens.folder import MOST_UNPACKED, Recording
from opparity._goldens.lanes import spread
from opparity._goldens.recorder import TOO_LARGE, Record, Recorded
from opparity._goldens.replayer import CHECKS
from opparity._pipeline import plan
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source

DEFAULT_CASES = 40
_ELEMENTS_FOR_EACH_CASE = 500
"""A larger recording also takes larger tensors."""
_MOST_DRAWS_FOR_EACH_CASE = 5
_CASES_IN_A_TASK = 100


@dataclass(frozen=True)
class Summary:
    name: str
    cases: int
    bytes: int
    left_out: dict[str, int]
    """Draws by the reason."""
    errors: int
    """Of those, how many were opparity's own fault."""


def run(
    sources: Sequence[Source], recording: Recording, context: RunContext, executors: Sequence[Executor]
) -> Iterator[Summary]:
    """Nothing takes effect until the recording is committed."""
    names = Counter(source.name for source in sources)
    if twice := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"Two files are named {twice[0]}, and a golden goes by its file's name. Rename one.")
    return spread(lambda source, executor: _record(source, recording, context, executor), sources, executors)


def _record(source: Source, recording: Recording, context: RunContext, executor: Executor) -> Summary:
    golden = schema.Golden(
        kind="operator" if source.op else "file",
        name=source.name,
        revision=entry.revision if (entry := source.entry) else 0,
        seed=context.settings.seed,
        versions={"torch": str(torch.__version__), "opparity": metadata.version("opparity")},
        machine=schema.printable(f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"),
        objects=[] if source.op else executor.call(_objects, source),
        cases=[],
    )
    if golden.name != schema.printable(golden.name):
        raise UsageError(f"The name {golden.name!r} cannot be stored. Rename the file.")
    outcomes = list((_generated if source.op else _given)(source, golden, context, executor))
    kept = [outcome for outcome in outcomes if isinstance(outcome, Recorded)]
    if sum(outcome.size for outcome in kept) > MOST_UNPACKED:
        raise UsageError(f"The golden of {source.name} would be too large to replay. Record fewer or smaller cases.")
    tensors: dict[str, Tensor] = {key: spec for outcome in kept for key, spec in outcome.tensors.items()}
    golden = structs.replace(golden, cases=[outcome.stored for outcome in kept])
    size = recording.add(golden, arrays.packed(tensors)) if kept else 0
    reasons = Counter(outcome.reason for outcome in outcomes if not isinstance(outcome, Recorded))
    errors = sum(outcome.status is Status.ERROR for outcome in outcomes)
    return Summary(source.name, len(kept), size, dict(reasons.most_common()), errors)


def _generated(source: Source, golden: schema.Golden, context: RunContext, executor: Executor) -> Iterator[Outcome]:
    """Each signature gets ordinary values and one hostile set. Draws that are left out are made up for."""
    op, wanted = source.entry, context.settings.cases or DEFAULT_CASES
    assert op is not None
    try:
        dtypes = executor.call(plan.try_dtypes, source)
    except WorkerLost:
        dtypes = tuple(op.dtypes)
    made = plan.for_op(source, op, context, lambda cases, checks: _live(source, executor, cases, checks), dtypes)
    if made.space is None:
        yield Outcome(None, reason=made.notes[0] if made.notes else "none of the checks applies to it")
        return
    invalid = made.space.invalid or plan.INVALID_SHARE * (Check.ERRORS in made.checks)
    job = Record(source, made.checks & CHECKS, (), replace(made.space, invalid=invalid), golden=golden)
    kept = 0
    # An operator whose every call is large, such as a whole network, gets a few all the same.
    for most, goal in ((_ELEMENTS_FOR_EACH_CASE * max(wanted, 2), wanted), (MOST_ELEMENTS, min(wanted, 4))):
        drawn, large = 0, False
        while kept < goal and drawn < _MOST_DRAWS_FOR_EACH_CASE * max(goal, 4):
            numbers = range(drawn, drawn := drawn + min(goal - kept, _CASES_IN_A_TASK))
            keys = tuple(Key(n // 2, n % 2 * (1 + n // 2 % 3)) for n in numbers)
            outcomes = executor.evaluate(replace(job, items=keys, most_elements=most))
            kept += sum(isinstance(outcome, Recorded) for outcome in outcomes)
            large |= any(outcome.reason == TOO_LARGE for outcome in outcomes)
            yield from outcomes
        if kept or not large:
            return


def _given(source: Source, golden: schema.Golden, context: RunContext, executor: Executor) -> Iterator[Outcome]:
    subject = executor.call(RunContext.given, source)
    made = plan.for_inputs(subject, context, lambda cases, checks: _live(source, executor, cases, checks))
    for case in made.cases:
        yield from executor.evaluate(Record(source, made.checks & CHECKS, (case,), golden=golden))


def _live(source: Source, executor: Executor, cases: Sequence[Case], checks: frozenset[Check]) -> list[Outcome]:
    return executor.evaluate(Request(source, checks, tuple(cases), scope=source.name))


def _objects(context: RunContext, source: Source) -> list[str]:
    return calls.kinds_of(context.subject(source).objects)
