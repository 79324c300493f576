"""Which cases a subject gets, given the checks and the target."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from opparity._cases import given
from opparity._cases.case import BackwardMode, Case, Form, dtype_name
from opparity._cases.generate import Generator, Key, Space
from opparity._catalog.op import ALL, FLOAT8, Op
from opparity._checks import subject
from opparity._checks.errors import NoGradientAtAll, declined
from opparity._checks.outcome import Outcome
from opparity._checks.reference import Rejected, run_reference
from opparity._core.dtypes import spelled
from opparity._core.errors import UsageError, unknown
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check
from opparity._pipeline.context import RunContext, UserInputs
from opparity._pipeline.sources import Source
from opparity._targets.base import Target
from opparity._targets.eager import is_plain_eager

Evaluate = Callable[[Sequence[Case], frozenset[Check]], list[Outcome]]
_INVALID_SHARE = 0.1
_CASES_IN_A_TASK = 200
_MOST_FOR_ALL_VARIANTS = 2**21
_SECONDS_A_CASE, _SECONDS_A_GRAPH = 0.02, 1
"""Generous guesses, for one case without a compiler and for one signature with one."""
_FEWER_VARIANTS = "the inputs are large, so at most one other layout and one backward pass were tried"
_FORWARD_ONLY = "no gradient flows through the subject, so it was checked as a forward-only kernel"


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
    source: Source, op: Op, context: RunContext, evaluate: Evaluate, dtypes: tuple[torch.dtype, ...] | None = None
) -> Plan:
    """`dtypes` are the supported ones, if they have been tried already."""
    settings, target = context.settings, context.target
    checks = checks_for(settings, target) - {Check(name) for name in op.limits if name in list(Check)}
    dtypes = try_dtypes(context, source) if dtypes is None else dtypes
    if settings.dtypes is not None:
        dtypes = tuple(dtype for dtype in dtypes if dtype in dtypes_named(settings.dtypes))
    if not dtypes or not checks:
        among = f" in {' or '.join(settings.dtypes)}" if settings.dtypes else ""
        return Plan(checks, notes=() if dtypes else (f"{op.name} has no call{among} that runs on the CPU",))
    notes: tuple[str, ...] = ()
    if Check.GRADIENT in checks and settings.checks is None and not source.is_catalog_op:
        only_gradients = Generator(op.name, op.generate, Space(dtypes, plain=False, layouts=False), settings.seed)
        if _forward_only(evaluate([only_gradients.case(Key(n, 0)) for n in range(12)], frozenset({Check.GRADIENT}))):
            checks, notes = checks - {Check.GRADIENT}, (_FORWARD_ONLY,)
    space = space_for(source, checks, context, dtypes)
    budget = settings.cases or target.signatures * target.draws
    # A small budget still gets a few dozen signatures where they are cheap, and a few where they are not.
    draws = max(1, min(target.draws, budget // (4 if target.batch_size > 1 else 12)))
    per_task = target.batch_size * 2 if target.batch_size > 1 else max(1, _CASES_IN_A_TASK // draws)
    huge = Generator(op.name, op.generate, space, settings.seed).huge() if settings.huge and space.plain else []
    return Plan(checks, space, tuple(huge), budget=budget, draws=draws, per_task=per_task, notes=notes)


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


def for_inputs(subject: UserInputs, context: RunContext, evaluate: Evaluate) -> Plan:
    settings, target = context.settings, context.target
    checks = checks_for(settings, target) - {Check.ERRORS}
    base, *others = target.variants(subject.case)
    cases = [replace(base, measure=True, given=True), *others] if checks - {Check.LAYOUT, Check.GRADIENT} else []
    if not (base.large and cases):
        require_valid(base, evaluate([base], frozenset({Check.FORWARD}))[0])
    layouts = list(given.layout_variants(base)) if Check.LAYOUT in checks else []
    notes: tuple[str, ...] = ()
    # Reentrant checkpointing would fill in `.grad` on the weights that the subject closes over.
    gradients = list(given.gradient_variants(base, [mode for mode in modes_for(checks, target) if mode != "reentrant"]))
    gradients = gradients if Check.GRADIENT in checks else []
    if base.elements > _MOST_FOR_ALL_VARIANTS and max(len(layouts), len(gradients)) > 1:
        layouts, gradients, notes = layouts[:1], gradients[:1], (_FEWER_VARIANTS,)
    cases += layouts
    if gradients:
        unasked = settings.checks is None and not any(tensor.requires_grad for tensor in base.arguments.values())
        if (
            unasked
            and not subject.own_reference
            and _forward_only(evaluate(gradients[:1], frozenset({Check.GRADIENT})))
        ):
            notes += (_FORWARD_ONLY,)
        else:
            cases += [*gradients, *(next(given.gradient_variants(other, ())) for other in others)]
    return Plan(checks, cases=tuple(cases), budget=len(cases), notes=notes)


def require_valid(case: Case, outcome: Outcome) -> None:
    if outcome.status is None:
        raise UsageError(f"{case.op} cannot be checked on these inputs: {outcome.reason}")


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


def checks_for(settings: Settings, target: Target) -> frozenset[Check]:
    return target.checks if settings.checks is None else settings.checks & (target.checks | target.checks_by_name)


def modes_for(checks: frozenset[Check], target: Target) -> tuple[BackwardMode, ...]:
    lacking = () if _can_checkpoint(torch.device(target.device).type) else ("checkpoint", "reentrant")
    return tuple(mode for mode in target.backward_modes if mode not in lacking) if Check.GRADIENT in checks else ()


def _can_checkpoint(device_type: str) -> bool:
    """Checkpointing re-enters autocast, which a new device may not have yet."""
    try:
        torch.autocast(device_type, enabled=False)
    except (AssertionError, RuntimeError):
        return False
    return True


def _forward_only(outcomes: Sequence[Outcome]) -> bool:
    """Whether every attempt at a gradient found none at all."""
    tried = [outcome for outcome in outcomes if outcome.judged]
    return bool(tried) and all(o.failure and isinstance(o.failure.mismatch, NoGradientAtAll) for o in tried)
