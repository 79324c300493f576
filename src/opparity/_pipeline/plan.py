"""Which cases an operator gets, given the checks and the target."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from opparity._cases.case import BackwardMode, Case, Form, TransformKind, dtype_name
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog.op import ALL, FLOAT8, USER, Op
from opparity._checks import conventions, subject
from opparity._checks.errors import NoGradientAtAll, declined
from opparity._checks.outcome import Outcome
from opparity._checks.reference import Rejected, run_reference
from opparity._checks.survey import Survey
from opparity._core.dtypes import spelled
from opparity._core.errors import unknown
from opparity._core.settings import Settings
from opparity._core.vocabulary import FURTHER, TRANSFORMS, Check, Convention
from opparity._pipeline.context import RunContext
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.sources import Source
from opparity._targets.base import Target
from opparity._targets.eager import is_eager, is_plain_eager

Evaluate = Callable[[Sequence[Case], frozenset[Check]], list[Outcome]]
_INVALID_SHARE = 0.1
_CASES_IN_A_TASK, _SURVEYED = 200, 12
_SECONDS_A_CASE, _SECONDS_A_GRAPH = 0.02, 1
"""Generous guesses, for one case without a compiler and for one signature with one."""
FORWARD_ONLY = "no gradient flows through the subject, so it was checked as a forward-only kernel"


@dataclass(frozen=True)
class Plan:
    checks: frozenset[Check]
    space: Space | None = None
    cases: tuple[Case, ...] = ()
    """The cases that are spelled out. The rest are generated, and named by their keys."""
    budget: int = 0
    draws: int = 1
    per_task: int = 1
    """Signatures in one task."""
    notes: tuple[str, ...] = ()
    may_lack_gradient: bool = False
    """The subject may be a forward-only kernel, and its call is too large to try that beforehand."""

    def batch(self, start: int, end: int | None) -> tuple[Case | Key, ...]:
        """What follows the first `start` draws. It is empty after `end` generated cases, if there is an end."""
        if start < len(self.cases):
            return self.cases[start:]
        first, size = start - len(self.cases), self.per_task * self.draws
        stop = (first // size + 1) * size
        return tuple(Key(*divmod(n, self.draws)) for n in range(first, stop if end is None else min(stop, end)))

    def within(self, seconds: float, target: Target) -> "Plan":
        """With batches small enough for every operator to get a turn, when each has only this long."""
        cost = _SECONDS_A_GRAPH if target.batch_size > 1 else _SECONDS_A_CASE * self.draws
        return replace(self, per_task=max(1, min(self.per_task, int(seconds / cost))))


def dtypes_named(names: Sequence[str]) -> list[torch.dtype]:
    known = {dtype_name(dtype): dtype for dtype in (*ALL, *FLOAT8)}
    for name in map(spelled, names):
        if name not in known:
            raise unknown("dtype", name, known)
    return [known[spelled(name)] for name in names]


def for_op(
    source: Source, op: Op, executor: Executor, evaluate: Evaluate, dtypes: tuple[torch.dtype, ...] | None = None
) -> Plan:
    """`dtypes` are the supported ones, if they have been tried already."""
    context = executor.context
    settings, target = context.settings, context.target
    checks = checks_for(settings, target, not source.stored) - {Check(n) for n in op.limits if n in list(Check)}
    checks -= {Check.JVP} if Check.GRADIENT in op.limits else set()
    dtypes = try_dtypes(context, source) if dtypes is None else dtypes
    if settings.dtypes is not None:
        dtypes = tuple(dtype for dtype in dtypes if dtype in dtypes_named(settings.dtypes))
    if not dtypes or not checks:
        among = f" in {' or '.join(settings.dtypes)}" if settings.dtypes else ""
        return Plan(checks, notes=() if dtypes else (f"{op.name} has no call{among} that runs on the CPU",))
    notes: tuple[str, ...] = ()
    plain = Generator(op.name, op.generate, Space(dtypes, layouts=False, modes=()), settings.seed)
    samples = [] if source.is_catalog_op and op.family != USER else [plain.case(Key(n, 0)) for n in range(_SURVEYED)]
    checks, guarded = surveyed(source, executor, checks, samples)
    if Check.GRADIENT in checks and settings.checks is None and not source.is_catalog_op:
        only_gradients = Generator(
            op.name, op.generate, Space(dtypes, plain=False, layouts=False, guarded=guarded), settings.seed
        )
        if forward_only(evaluate([only_gradients.case(Key(n, 0)) for n in range(12)], frozenset({Check.GRADIENT}))):
            checks, notes = checks - {Check.GRADIENT, Check.JVP}, (FORWARD_ONLY,)
    budget = settings.cases or target.signatures * target.draws
    # A small budget still gets a few dozen signatures where they are cheap, and a few where they are not.
    draws = max(1, min(target.draws, budget // (4 if target.batch_size > 1 else 12)))
    space = replace(
        space_for(source, checks, context, dtypes),
        guarded=guarded,
        transforms=_transforms(source, checks, target),
        transform_period=0 if checks <= TRANSFORMS else 2 if is_eager(target) and draws > 2 else 8,
        last_draw=draws - 1,
        resizes=target.is_dynamic and not source.stored,
    )
    if not (checks - TRANSFORMS or space.transforms):
        return Plan(checks, notes=notes)
    per_task = target.batch_size * 2 if target.batch_size > 1 else max(1, _CASES_IN_A_TASK // draws)
    huge = Generator(op.name, op.generate, space, settings.seed).huge() if settings.huge and space.plain else []
    return Plan(checks, space, tuple(huge), budget=budget, draws=draws, per_task=per_task, notes=notes)


def _transforms(source: Source, checks: frozenset[Check], target: Target) -> tuple[TransformKind, ...]:
    """Dual tensors are for eager alone, since a compiler that drops their tangents drops those of any operator."""
    turns: list[tuple[Check, TransformKind]] = [
        (Check.JVP, "dual" if is_eager(target) else "jvp"),
        (Check.VMAP, "vmap"),
    ]
    if not (is_plain_eager(target) and source.is_catalog_op):
        turns.append((Check.AUTOCAST, "autocast"))
    if is_eager(target):
        turns += [(Check.JVP, "jvp"), (Check.VMAP, "vmap"), (Check.JVP, "jvp twice")]
    return tuple(kind for check, kind in turns if check in checks)


def space_for(
    source: Source, checks: frozenset[Check], context: RunContext, dtypes: tuple[torch.dtype, ...] = ()
) -> Space:
    """Which calls suit the checks, the subject and the target. Cases are generated in it, or `fitted` to it."""
    settings, target, op = context.settings, context.target, source.entry
    forms: tuple[Form, ...] = ("function",)
    if op is not None and checks & {Check.MUTATION, Check.LAYOUT} and Check.MUTATION in target.checks:
        forms = tuple(form for form in op.forms if source.is_catalog_op or form in ("function", "out"))
    # PyTorch rejects what it rejects, so against itself the check says nothing unless the user insists.
    pointless = is_plain_eager(target) and source.is_catalog_op and not source.stored and settings.checks is None
    invalid = 1 if checks == {Check.ERRORS} else _INVALID_SHARE
    return Space(
        dtypes,
        forms,
        plain=bool(checks - {Check.LAYOUT, Check.GRADIENT, Check.ERRORS}),
        layouts=Check.LAYOUT in checks,
        modes=tuple(mode for mode in modes_for(checks, target) if op is None or mode not in op.limits),
        invalid=invalid if Check.ERRORS in checks and not pointless else 0,
        producers=target.fuses,
        two_devices=settings.device != "cpu",
    )


def surveyed(
    source: Source, executor: Executor, checks: frozenset[Check], cases: Sequence[Case], varies: bool = False
) -> tuple[frozenset[Check], bool]:
    """The checks without `registration` if no custom operator is called, and whether the cases get guard zones."""
    wants_guards = is_eager(executor.context.target) and (varies or Check.MUTATION in checks)
    pytorchs = source.is_catalog_op and source.entry is not None and source.entry.family != USER
    found = Survey()
    if cases and not (pytorchs or source.stored) and (wants_guards or Check.REGISTRATION in checks):
        try:
            found = executor.call(RunContext.survey, source, cases)
        except WorkerLost:
            # The search will pin that on a case.
            found = Survey(raw_memory=True)
    return checks if found.custom_operators else checks - {Check.REGISTRATION}, wants_guards and found.raw_memory


def try_dtypes(context: RunContext, source: Source) -> tuple[torch.dtype, ...]:
    """For an executor, since the reference may crash."""
    op = source.entry
    assert op is not None
    usual, named = supported_dtypes(op), dtypes_named(context.settings.dtypes or ())
    narrow = tuple(dtype for dtype in FLOAT8 if dtype in named and dtype not in usual and torch.float32 in usual)
    # Few operators have a float8 kernel on the CPU. Another implementation is held to the reference in float32.
    own_kernel = source.is_catalog_op and context.settings.device == "cpu"
    return usual + (supported_dtypes(replace(op, dtypes=narrow)) if narrow and own_kernel else narrow)


@functools.cache
def supported_dtypes(op: Op) -> tuple[torch.dtype, ...]:
    """The declared dtypes in which the reference accepts one of a few small calls."""
    generator = Generator(op.name, op.generate, Space(tuple(op.dtypes), layouts=False, modes=()), 0)
    reference = subject.for_op(op)

    def works(index: int) -> bool:
        for variant in range(4):
            try:
                run_reference(reference, generator.simplest(index, variant), "cpu")
            except Rejected as rejected:
                if declined(rejected.__cause__ or rejected) and variant:
                    return False
            else:
                return True
        return False

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        return tuple(dtype for index, dtype in enumerate(op.dtypes) if works(index))


def checks_for(settings: Settings, target: Target, further: bool = False) -> frozenset[Check]:
    """`further` adds the transforms and `registration` to the default."""
    lacking = (
        {Check.GRADIENT, Check.JVP} if Convention.INFERENCE_ONLY in conventions.in_force(target, settings) else set()
    )
    if settings.checks is None:
        return (target.checks | (target.checks_by_name & FURTHER if further else frozenset())) - lacking
    return settings.checks & (target.checks | target.checks_by_name) - lacking


def modes_for(checks: frozenset[Check], target: Target) -> tuple[BackwardMode, ...]:
    lacking = () if _can_checkpoint(torch.device(target.device).type) else ("checkpoint", "reentrant")
    if Check.GRADIENT not in checks:
        return ("plain",) if checks == {Check.AUTOCAST} and Check.GRADIENT in target.checks else ()
    return tuple(mode for mode in target.backward_modes if mode not in lacking)


def _can_checkpoint(device_type: str) -> bool:
    """Checkpointing re-enters autocast, which a new device may not have yet."""
    try:
        torch.autocast(device_type, enabled=False)
    except (AssertionError, RuntimeError):
        return False
    return True


def forward_only(outcomes: Sequence[Outcome]) -> bool:
    """Whether every attempt at a gradient found none at all."""
    tried = [outcome for outcome in outcomes if outcome.judged]
    return bool(tried) and all(o.failure and isinstance(o.failure.mismatch, NoGradientAtAll) for o in tried)
