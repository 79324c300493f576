"""A subject as a suite to record: which cases its golden gets, and storing them."""

import itertools
import math
import platform
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch
from msgspec import structs

from opparity._cases.case import Case, Tensor
from opparity._cases.generate import BALANCED, MOST_ELEMENTS, Key
from opparity._catalog.tracing import Composite
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.vocabulary import Status
from opparity._goldens import arrays, calls, schema
from opparity._goldens.folder import MOST_UNPACKED, Recording
from opparity._goldens.judging import CHECKS
from opparity._goldens.recorder import TOO_LARGE, Recorded, RecordJob
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.executors import Executor
from opparity._pipeline.known import KnownFailures
from opparity._pipeline.sources import Source
from opparity._pipeline.suites import Live, Suite

DEFAULT_CASES = 40
_ELEMENTS_FOR_EACH_CASE = 500
"""A larger recording also takes larger tensors."""
_MOST_DRAWS_FOR_EACH_CASE = 5
_CASES_IN_A_JOB = 100
_CANDIDATES = 150
"""The calls among which those that cover the arguments are chosen."""


@dataclass(frozen=True)
class Summary:
    name: str
    cases: int
    bytes: int
    left_out: dict[str, int]
    """Draws by the reason."""
    errors: int
    """Of those, how many were opparity's own fault."""


class Recordable(Suite):
    """Adds the subject's golden to a recording, in one task. Nothing takes effect until that is committed."""

    summary: Summary

    def __init__(self, source: Source, recording: Recording) -> None:
        if source.name != schema.printable(source.name):
            raise UsageError(f"The name {source.name!r} cannot be stored. Rename the file.")
        super().__init__(replace(source, stored=True))
        self._recording = recording

    def search(self, executor: Executor, request: Request, known: KnownFailures) -> list[Outcome]:
        source = self.source
        golden = schema.Golden(
            kind="operator" if source.op else "file",
            name=source.name,
            revision=entry.revision if (entry := source.entry) else 0,
            seed=executor.context.settings.seed,
            versions={"torch": str(torch.__version__), "opparity": metadata.version("opparity")},
            machine=schema.printable(f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"),
            objects=[] if source.op else executor.call(calls.arguments_of, source)[0],
            cases=[],
        )
        made = Live(source).plan(executor, None)
        job = RecordJob(source, made.checks & CHECKS, (), made.space, golden=golden)
        if made.space is not None:
            outcomes = _generated(job, executor)
        elif made.cases:
            outcomes = [outcome for case in made.cases for outcome in executor.evaluate(replace(job, items=(case,)))]
        else:
            outcomes = [Outcome(None, reason=made.notes[0] if made.notes else "none of the checks applies to it")]
        kept = [outcome for outcome in outcomes if isinstance(outcome, Recorded)]
        if sum(outcome.size for outcome in kept) > MOST_UNPACKED:
            raise UsageError(
                f"The golden of {source.name} would be too large to replay. Record fewer or smaller cases."
            )
        tensors: dict[str, Tensor] = {key: spec for outcome in kept for key, spec in outcome.tensors.items()}
        golden = structs.replace(golden, cases=[outcome.stored for outcome in kept])
        size = self._recording.add(golden, arrays.packed(tensors)) if kept else 0
        reasons = Counter(outcome.reason for outcome in outcomes if not isinstance(outcome, Recorded))
        errors = sum(outcome.status is Status.ERROR for outcome in outcomes)
        self.summary = Summary(source.name, len(kept), size, dict(reasons.most_common()), errors)
        return [replace(outcome, failure=None) for outcome in outcomes]


def _generated(job: RecordJob, executor: Executor) -> list[Outcome]:
    """The calls that cover the arguments. Then signatures as `check` has them, with ordinary and hostile values."""
    asked = executor.context.settings.cases
    wanted = asked or DEFAULT_CASES
    elements = _ELEMENTS_FOR_EACH_CASE * max(wanted, 2)
    outcomes = list(_covering(replace(job, most_elements=elements), executor, wanted // 2, asked is None))
    kept = sum(isinstance(outcome, Recorded) for outcome in outcomes)
    wanted = max(wanted, kept + wanted // 2)
    # An operator whose every call is large, such as a whole network, gets a few all the same.
    for most, goal in ((elements, wanted), (MOST_ELEMENTS, min(wanted, 4))):
        drawn = 0
        while kept < goal and drawn < _MOST_DRAWS_FOR_EACH_CASE * max(goal, 4):
            numbers = range(drawn, drawn := drawn + min(goal - kept, _CASES_IN_A_JOB))
            keys = tuple(Key(n // 2, n % 2 * (1 + n // 2 % 3)) for n in numbers)
            outcomes += executor.evaluate(replace(job, items=keys, most_elements=most))
            kept = sum(isinstance(outcome, Recorded) for outcome in outcomes)
        if kept or not any(outcome.reason == TOO_LARGE for outcome in outcomes):
            break
    return outcomes


def _covering(job: RecordJob, executor: Executor, room: int, may_grow: bool) -> Iterator[Outcome]:
    """Plain forward calls, which any target can run, with every kind of value of every argument; then pairs of those.

    They fill `room` cases at most, unless the golden `may_grow` and single arguments need more.
    """
    assert job.space is not None
    if not job.space.plain or isinstance(job.source.entry, Composite):
        return
    dtype = torch.float32 if torch.float32 in job.space.dtypes else job.space.dtypes[0]
    space = replace(job.space, dtypes=(dtype,), forms=("function",), layouts=False, modes=(), invalid=0)
    job = replace(job, space=space)
    candidates = executor.call(_candidates, job)
    singles: set[Hashable] = set()
    pairs: set[Hashable] = set()

    def gain(key: Key) -> tuple[int, int]:
        return len(set(candidates[key]) - singles), len(set(itertools.combinations(candidates[key], 2)) - pairs)

    while candidates:
        key = max(candidates, key=gain)
        new_singles, new_pairs = gain(key)
        if not (new_singles and may_grow) and (room <= 0 or not (new_singles or new_pairs)):
            return
        kinds = candidates.pop(key)
        (outcome,) = executor.evaluate(replace(job, items=(key,)))
        if isinstance(outcome, Recorded):
            singles.update(kinds)
            pairs.update(itertools.combinations(kinds, 2))
            room -= 1
        yield outcome


def _candidates(context: RunContext, job: RecordJob) -> dict[Key, list[Hashable]]:
    """Calls with ordinary values, each with the kinds of its arguments.

    In a call on a few elements an argument may have no effect, so those come last, and empty ones not at all.
    """
    keys = tuple(Key(BALANCED + number, 0) for number in range(_CANDIDATES))
    cases = dict(zip(keys, context.cases(replace(job, items=keys)), strict=True))
    sizes = {key: [tensor.numel for tensor in case.tensors.values()] for key, case in cases.items()}
    usable = [key for key in keys if all(sizes[key]) and sum(sizes[key]) <= (job.most_elements or math.inf)]
    usable.sort(key=lambda key: (any(1 in t.shape for t in cases[key].tensors.values()), sum(sizes[key]) < 8))
    arguments = {key: _arguments(cases[key]) for key in usable}
    names = list(dict.fromkeys(name for given in arguments.values() for name in given))
    return {key: [(name, given.get(name, "left out")) for name in names] for key, given in arguments.items()}


def _arguments(case: Case) -> dict[Hashable, Hashable]:
    """The kind of each argument, by its position or keyword. A module's constructor counts too."""
    given: dict[Hashable, Any] = dict([*enumerate(case.args), *case.kwargs.items()])
    if made := case.construction:
        given |= {("made", name): value for name, value in (*enumerate(made.args), *made.kwargs.items())}
        given["training"] = made.training
    return {name: _kind_of(value) for name, value in given.items()}


def _kind_of(value: Any) -> Hashable:
    """Flags and modes are each their own kind. Numbers go by type and by where they lie against 0 and 1."""
    if isinstance(value, Tensor):
        return "tensor", value.inexact, value.dtype == torch.bool, value.ndim == 0
    if isinstance(value, tuple | list):
        return "several", frozenset(map(_kind_of, value)) if len(value) < 3 else None, len(set(map(repr, value))) > 1
    if type(value) in (int, float):
        return type(value).__name__, (value > 0) - (value < 0), (value > 1) - (value < 1), math.isinf(value)
    return value if isinstance(value, bool | str | torch.dtype | torch.memory_format | None) else type(value).__name__
