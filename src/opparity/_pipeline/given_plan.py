"""Which cases a subject with inputs of its own gets: the given call, its layouts and gradients, and variations."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opparity._cases import given
from opparity._cases.case import COSTLY, Case
from opparity._cases.transforms import KINDS, transformed
from opparity._checks.outcome import Outcome
from opparity._core.errors import UsageError
from opparity._core.text import listed
from opparity._core.vocabulary import FURTHER, TRANSFORMS, Check, Vary
from opparity._pipeline import plan
from opparity._pipeline.context import RunContext, UserInputs
from opparity._pipeline.executors import Executor, WorkerLost
from opparity._pipeline.plan import Evaluate, Plan
from opparity._pipeline.sources import Source
from opparity._targets.eager import is_eager, is_plain_eager
from opparity._vary.variations import Variations, Wanted

_FEWER_VARIANTS = "the inputs are large, so one other layout and one backward pass were tried, and few calls repeated"
_FOR_INFERENCE = frozenset({Check.FORWARD, Check.MUTATION, Check.RNG, Check.REPEAT, Check.REGISTRATION})
"""A KernelBench solution promises no more."""


def for_inputs(source: Source, executor: Executor, evaluate: Evaluate) -> Plan:
    context, subject = executor.context, executor.call(RunContext.given, source)
    settings, target, vary = context.settings, context.target, varied(source, context)
    checks = plan.checks_for(settings, target, further=vary == frozenset(Vary)) - {Check.ERRORS}
    checks &= _FOR_INFERENCE if source.solution and settings.checks is None else checks
    checks &= {Check.FORWARD} if subject.is_file else checks
    base, *others = target.variants(subject.case)
    checks, guarded = plan.surveyed(source, executor, checks, [] if base.large else [base], bool(vary))
    base = subject.contract.applied(replace(base, guarded=guarded))
    cases = [given.as_given(base), *others] if checks - {Check.LAYOUT, Check.GRADIENT, *TRANSFORMS} else []
    if not (base.large and cases):
        require_valid(base, evaluate([base], frozenset({Check.FORWARD}))[0])
    layouts = list(given.layout_variants(base)) if Check.LAYOUT in checks else []
    gradients, notes = _gradient_cases(base, subject, checks, context), list[str]()
    if base.elements > COSTLY and max(len(layouts), len(gradients)) > 1:
        layouts, gradients, notes = layouts[:1], gradients[:1], [_FEWER_VARIANTS]
    unasked = settings.checks is None and not any(tensor.requires_grad for tensor in base.arguments.values())
    optional = bool(gradients) and unasked and not subject.own_reference
    tried = optional and (bool(vary) or not base.large)
    if tried and plan.forward_only(evaluate(gradients[:1], frozenset({Check.GRADIENT}))):
        gradients, checks = [], checks - {Check.JVP}
        notes.append(plan.FORWARD_ONLY)
    cases += [*layouts, *gradients, *(next(given.gradient_variants(other, ())) for other in others if gradients)]
    cases += _transformed(base, subject, checks, context, trains=bool(gradients) or Check.GRADIENT not in checks)
    wanted = Wanted(
        vary | {Vary.SIZES} if target.is_dynamic or subject.free_sizes else vary,
        bool(gradients),
        Check.LAYOUT in checks,
    )
    found = variations_of(source, executor, base, wanted) if checks - TRANSFORMS else Variations()
    cases += found.cases
    notes += [*found.notes, *([] if source.stored else _not_varied(base, wanted.vary))]
    return Plan(
        checks, cases=tuple(cases), budget=len(cases), notes=tuple(notes), may_lack_gradient=optional and not tried
    )


def varied(source: Source, context: RunContext) -> frozenset[Vary]:
    if source.stored:
        return frozenset()
    return frozenset(Vary if source.solution else ()) if context.settings.vary is None else context.settings.vary


def variations_of(source: Source, executor: Executor, case: Case, wanted: Wanted) -> Variations:
    if not wanted.vary or source.stored:
        return Variations()
    try:
        return executor.call(RunContext.variations, source, case, wanted)
    except WorkerLost as error:
        cause = str(error).splitlines()[0].replace("loading the subject", "trying other calls on the reference")
        raise UsageError(f"{source.name} cannot be varied. {cause} Vary less, or make the reference raise.") from None


def require_valid(case: Case, outcome: Outcome) -> None:
    if outcome.status is None:
        raise UsageError(f"{case.op} cannot be checked on these inputs: {outcome.reason}")


def _gradient_cases(base: Case, subject: UserInputs, checks: frozenset[Check], context: RunContext) -> list[Case]:
    # Reentrant checkpointing would fill in `.grad` on the weights that the subject closes over.
    left_out = ("reentrant", "twice", "second") if subject.contract.backward_once else ("reentrant",)
    modes = [mode for mode in plan.modes_for(checks, context.target) if mode not in left_out]
    variants = given.gradient_variants(base, modes) if Check.GRADIENT in checks else ()
    return list(map(subject.contract.applied, variants))


def _transformed(
    base: Case, subject: UserInputs, checks: frozenset[Check], context: RunContext, trains: bool
) -> Iterator[Case]:
    """Under autocast the backward pass matters most, and it gets the dtype that the caller's own autocast has."""
    target, kind = context.target, torch.device(context.target.device).type
    backward = Check.GRADIENT in target.checks and trains and next(given.gradient_variants(base, ()), None)
    trained = subject.contract.applied(backward) if backward else base
    half = torch.get_autocast_dtype(kind) if torch.amp.is_autocast_available(kind) else None
    idle = {Check.AUTOCAST} if half is None or (is_plain_eager(target) and subject.own_reference) else set()
    seen: set[str] = set()
    for check in sorted(checks & FURTHER - idle):
        for name in KINDS.get(check, ()):
            for variant in range(3 if name == "vmap" and is_eager(target) and not base.large else 1):
                start = trained if name == "autocast" or (variant == 1 and Check.GRADIENT in checks) else base
                if (case := transformed(start, name, variant, half)) and case.signature not in seen:
                    seen.add(case.signature)
                    yield case


def _not_varied(case: Case, vary: frozenset[Vary]) -> list[str]:
    has = {
        Vary.SIZES: any(spec.ndim for spec in case.arguments.values()),
        Vary.VALUES: bool(case.arguments),
        Vary.SCALARS: bool(case.scalars),
        Vary.PARAMETERS: bool(case.state),
        Vary.CALLS: True,
    }
    fixed = [kind.value for kind in Vary if has[kind] and kind not in vary]
    return [f"the {listed(fixed)} were not varied; vary=True (--vary) does that"] if fixed else []
