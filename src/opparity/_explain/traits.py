"""States a case, and a cause, as the plain data that known failures are written in."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from opparity._cases.case import HUGE, Case, Tensor, dtype_name
from opparity._cases.values import extreme_elements, peek, period_of, representative
from opparity._checks.outcome import Failure
from opparity._core import dtypes
from opparity._core.known import DEATHS, NO_DTYPE, Facts, Scope
from opparity._core.vocabulary import Check, Severity, rank
from opparity._explain import programs
from opparity._explain.causes import Cause
from opparity._explain.conditions import Trigger, traits_of_the_call
from opparity._explain.value_conditions import LARGE, SMALL


def facts_of(case: Case) -> Facts:
    traits = {*traits_of_the_call(case), *(trait for tensor in case.arguments.values() for trait in _of_values(tensor))}
    return Facts(dtype_name(case.dtype), frozenset(traits), max((t.numel for t in case.arguments.values()), default=0))


def _of_values(tensor: Tensor) -> list[str]:
    try:
        values = period_of(tensor) if tensor.numel > HUGE else representative(peek(tensor))
        numbers = values.abs().double() if values.is_complex() else values.double()
        unusual = extreme_elements(values)
    except (RuntimeError, TypeError):
        return []  # A user's tensor in a dtype that has no arithmetic.
    size = numbers.abs()
    present = {
        "nan": numbers.isnan(),
        "inf": numbers.isinf(),
        "large": size.isfinite() & (size > LARGE),
        "small": (size > 0) & (size < SMALL),
        "zero": size == 0,
        "negative": numbers < 0,
        "extreme": unusual,
        "ties": torch.tensor(numbers.unique().numel() < numbers.numel()),
    }
    return [trait for trait, where in present.items() if where.any()]


def size_class(elements: int) -> int:
    """The power of two at or below, which is all that an entry says of a size."""
    return 1 << elements.bit_length() >> 1


def scopes_of(cause: Cause, asked: Sequence[str] | None) -> tuple[Scope, ...]:
    """Between them they cover every member, each with as much of the trigger as holds for it.

    `asked` are the dtypes that the run was limited to.
    """
    # Only the first operator to meet a general cause shrinks it, and which one is first must not decide an entry.
    cause = Cause(cause.members[0], Trigger(otherwise="not looked for"), cause.members) if cause.general else cause
    needed, least = _stated(cause), _least_elements(cause.trigger)
    groups: dict[tuple[frozenset[str], int], list[tuple[Failure, Facts]]] = {}
    for member in cause.members:
        facts = facts_of(member.case)
        groups.setdefault((needed & facts.traits, least if facts.elements >= least else 0), []).append((member, facts))
    # A death is never put down to another kind of cause. Which pass it came in is not known.
    died, scopes = cause.failure.mismatch.symptom in DEATHS, []
    for (when, size), group in groups.items():
        whole = (when, size) == (needed, least)
        seen = {facts.dtype or NO_DTYPE for _, facts in group} | (_other_dtypes(cause, asked) if whole else set())
        # A search stops after a few deaths, so their dtypes are only a sample.
        any_dtype = (died and whole and _is_of_any_dtype(cause)) or not seen <= {*dtypes.NAMES, NO_DTYPE}
        checks = {member.mismatch.check for member, _ in group}
        scope = Scope(
            check=() if died else tuple(sorted(checks - {Check.LAYOUT} if Check.FORWARD in checks else checks)),
            dtype=() if any_dtype else tuple(sorted(seen)),
            symptom=tuple(sorted({member.mismatch.symptom for member, _ in group})),
            when=tuple(sorted(when)),
            min_elements=size,
        )
        scopes += [replace(scope, severity=severity) for severity in _severities(group)]
    return tuple(scopes)


def _severities(group: Sequence[tuple[Failure, Facts]]) -> list[Severity]:
    """The worst. An edge case does not stand for milder failures on ordinary inputs, so those are listed beside it."""
    worst = max((member.severity for member, _ in group), key=rank)
    milder = [m.severity for m, facts in group if m.severity is not Severity.EDGE and "extreme" not in facts.traits]
    return [worst, max(milder, key=rank)] if worst is Severity.EDGE and milder else [worst]


def _stated(cause: Cause) -> frozenset[str]:
    """The traits of the smallest case that its trigger names."""
    traits = facts_of(cause.failure.case).traits
    named = {condition.trait for condition in cause.trigger.conditions} | {f"invalid: {cause.failure.case.invalid}"}
    if programs.is_generated(cause.failure.case) and cause.trigger.explained:
        named |= {trait for trait in traits if trait.startswith("calls ")}
    return traits & named


def _least_elements(trigger: Trigger) -> int:
    """Half of what the smallest case needs, since shrinking does not find the very smallest."""
    least = max((size_class(condition.elements // 2) for condition in trigger.conditions), default=0)
    return 2**31 if "huge" in trigger.key else least


def _named_dtypes(trigger: Trigger) -> set[str]:
    return {name for condition in trigger.conditions for name in condition.dtypes if name in dtypes.NAMES}


def _is_of_any_dtype(cause: Cause) -> bool:
    return cause.trigger.explained and not _named_dtypes(cause.trigger)


def _other_dtypes(cause: Cause, asked: Sequence[str] | None) -> set[str]:
    """Those in which the smallest case was seen to fail too, which another seed is likely to meet."""
    floating = _is_of_any_dtype(cause) and dtype_name(cause.failure.case.dtype) in dtypes.FLOATS
    found = set(dtypes.FLOATS) if floating else _named_dtypes(cause.trigger)
    return found if asked is None else found & set(map(dtypes.spelled, asked))
