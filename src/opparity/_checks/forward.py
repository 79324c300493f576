"""The `forward` and `layout` checks: the outputs are the reference's, whatever the strides of the inputs."""

from dataclasses import replace
from typing import Any

import torch

from opparity._cases import tree
from opparity._cases.case import dtype_name
from opparity._cases.observation import Observation, Slot, as_tensor, is_numpy
from opparity._checks import conventions, cross_checks, draws
from opparity._checks.assertions import fact_mismatch, source
from opparity._checks.outcome import LEFT_WIDE, SINGLE_PRECISION, Mismatch
from opparity._checks.trial import Trial
from opparity._core.text import abridged
from opparity._core.vocabulary import Check
from opparity._torch_private import compilers

_MANNERS = {
    (torch.float32, torch.float16): LEFT_WIDE,
    (torch.float32, torch.bfloat16): LEFT_WIDE,
    (torch.float32, torch.float64): SINGLE_PRECISION,
    (torch.complex64, torch.complex128): SINGLE_PRECISION,
}
"""By the dtype of a result, and the one that it should have."""
_COMPARABLE = (type(None), bool, int, str, bytes, torch.dtype)


def outputs(trial: Trial) -> Mismatch | None:
    check = Check.LAYOUT if trial.case.strided else Check.FORWARD
    note_subject(trial)
    expected = trial.eager.of_kind("output")
    trial.got.look_up(expected)
    got, expected = _lined_up(trial, trial.got.of_kind("output"), expected)
    got = _in_dtypes_of(trial, got, expected)
    if declared := conventions.in_force(trial.target, trial.settings):
        if (conformed := conventions.conformed(trial.case, got, expected, declared)) is None:
            trial.doubts[check] = conventions.OTHER_PROMOTION
            return None
        got = conformed
    if got.keys() != expected.keys():
        return _structure(check, got, expected)
    numeric: Observation = {}
    for slot, value in got.items():
        if mismatch := describe_difference(trial, check, slot, value, expected[slot]):
            return mismatch
        if isinstance(value, torch.Tensor | float | complex) or is_numpy(value):
            numeric[slot] = value
            _note_strides(trial, value, expected[slot])
    if not numeric and any(map(torch.is_tensor, trial.eager.of_kind("output").values())):
        trial.doubts[check] = "none of the tensors in the reference's result has a counterpart in the subject's"
        return None
    mismatch = trial.compare(check, numeric)
    return mismatch or (cross_checks.consult if trial.plain_eager else draws.across)(trial, check)


def note_subject(trial: Trial) -> None:
    """Says what a pass of this subject leaves open."""
    trial.notes += trial.subject.notes
    if trial.plain_eager and not trial.subject.torch_reference and trial.case.backward is None:
        trial.notes.append(
            "the subject was only compared with itself, which finds lost precision and wrong gradients "
            "but not a wrong formula; give a reference, a target or a device"
        )


def _lined_up(trial: Trial, got: Observation, expected: Observation) -> tuple[Observation, Observation]:
    """Without the objects that are compared by their contents, and what only one side's object needs to hold."""
    objects = {slot.name for side in (got, expected) for slot, value in side.items() if _is_object(value)}
    if not objects and got.keys() == expected.keys():
        return got, expected

    def around(slot: Slot) -> list[str]:
        return [prefix for prefix in tree.prefixes(slot.name)[:-1] if prefix in objects]

    known = {prefix for slot in expected for prefix in tree.prefixes(slot.name)}

    def is_further_attribute(slot: Slot) -> bool:
        shared = max(known.intersection(tree.prefixes(slot.name)), key=len, default="")
        return slot.name.startswith(".", len(shared)) and bool(around(slot))

    one_sided = [slot for slot in (got | expected) if (slot in got) != (slot in expected)]
    one_sided = [s for s in one_sided if tree.is_private(s.name) or (s in got and is_further_attribute(s))]
    traced = [slot for slot, value in got.items() if compilers.is_traced(value)]
    for slots, reason in ((one_sided, "only one side has it"), (traced, "the target does not return it")):
        if names := [str(slot) for slot in slots if isinstance(expected.get(slot, got.get(slot)), torch.Tensor)]:
            trial.notes.append(f"{abridged(names)} is not compared, because {reason}")
    left_out = {*one_sided, *traced}
    left_out |= {Slot("output", name) for slot in expected.keys() - left_out for name in around(slot)}
    if unopened := [slot for slot in expected.keys() - left_out if around(slot) and _is_object(expected[slot])]:
        trial.notes.append(f"the contents of {abridged(sorted(map(str, unopened)))} are not compared")
    left_out.update(unopened)
    got, expected = ({slot: side[slot] for slot in side if slot not in left_out} for side in (got, expected))
    return got, expected


def _in_dtypes_of(trial: Trial, got: Observation, expected: Observation) -> Observation:
    """Under autocast, code other than the reference's may leave in float32 what that narrows, or the reverse."""
    transform = trial.case.transform
    if not (transform and transform.dtype) or trial.subject.reference is trial.subject.function:
        return got
    either, converted = {torch.float32, transform.dtype}, dict(got)
    for slot, value in got.items():
        if {getattr(side, "dtype", None) for side in (value, expected.get(slot))} == either:
            trial.notes.append("under autocast, some outputs have another dtype than the reference's")
            converted[slot] = value.to(expected[slot].dtype)
    return converted


def _is_object(value: Any) -> bool:
    return not isinstance(value, tree.NUMBERS) and not _is_comparable(value)


def _is_comparable(value: Any) -> bool:
    """Whether `==` decides, and `repr` is source text."""
    return all(map(_is_comparable, value)) if isinstance(value, set | frozenset) else isinstance(value, _COMPARABLE)


def describe_difference(trial: Trial, check: Check, slot: Slot, got: Any, expected: Any) -> Mismatch | None:
    """A difference in type, shape or dtype, or in a value that cannot round."""
    read, name = source(slot), str(slot)
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor):
        mine, theirs = (as_tensor(value) if value.is_nested else value for value in (got, expected))
    elif is_numpy(expected) or is_numpy(got) or (isinstance(expected, float | complex) and as_tensor(got) is not None):
        mine, theirs = as_tensor(got), as_tensor(expected)
    else:
        mine = theirs = None
    if mine is None or theirs is None:
        return _difference_of_objects(trial, check, slot, got, expected)
    if mine.shape != theirs.shape:
        shape = tuple(theirs.shape)
        return fact_mismatch(
            check, "shape", f"shape of {name}", tuple(mine.shape), shape, f"tuple({read}.shape)", repr(shape)
        )
    # A reference in NumPy, or one that had to be given float64, cannot say which width is right.
    strict = (
        isinstance(expected, torch.Tensor)
        and isinstance(got, torch.Tensor)
        and trial.reference.convention.convert is None
        and trial.settings.budget is None
    )
    if mine.dtype != theirs.dtype and (strict or _category(mine.dtype) != _category(theirs.dtype)):
        shown = dtype_name(mine.dtype), dtype_name(theirs.dtype)
        mismatch = fact_mismatch(check, "dtype", f"dtype of {name}", *shown, f"{read}.dtype", str(theirs.dtype))
        return replace(mismatch, manner=_MANNERS.get((mine.dtype, theirs.dtype), ""))
    return None


def _difference_of_objects(trial: Trial, check: Check, slot: Slot, got: Any, expected: Any) -> Mismatch | None:
    read = source(slot)
    if _is_comparable(expected) and _is_comparable(got):
        return (
            None
            if got == expected
            else fact_mismatch(check, "object", str(slot), repr(got), repr(expected), read, repr(expected))
        )
    mine, theirs = type(got).__name__, type(expected).__name__
    if mine != theirs:
        return fact_mismatch(check, "type", f"type of {slot}", mine, theirs, f"type({read}).__name__", repr(theirs))
    trial.notes.append(f"{slot} is a {mine}, whose contents are not compared")
    return None


def _structure(check: Check, got: Observation, expected: Observation) -> Mismatch:
    lacking = [slot for slot in expected if slot not in got]
    proof = [
        "def leaves(value):",
        "    value = vars(value) if hasattr(value, '__dataclass_fields__') else value",
        "    value = dict(enumerate(value)) if isinstance(value, (tuple, list, collections.deque)) else value",
        "    return [(k, *p) for k in value for p in leaves(value[k])] if hasattr(value, 'keys') else [()]",
    ]
    if lacking:
        test = [f"    assert leaves({source(lacking[0])}) == [()], leaves(result)"]
        proof += ["try:", *test, "except (LookupError, TypeError, AttributeError):"]
        proof.append(f"    raise AssertionError({f'there is no {lacking[0]}'!r}) from None")
    else:
        extra = next(slot for slot in got if slot not in expected)
        proof += ["try:", f"    {source(extra)}", "except (LookupError, TypeError, AttributeError):", "    pass"]
        proof += ["else:", f"    assert leaves({source(extra)}) != [()], {f'{extra} is not expected'!r}"]
    shown = (abridged(list(map(str, side)), 6) or "nothing" for side in (got, expected))
    return Mismatch(check, "structure", "got {}; expected {}".format(*shown), ("import collections", *proof))


def _category(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool


def _note_strides(trial: Trial, got: Any, expected: Any) -> None:
    dense = all(isinstance(v, torch.Tensor) and v.layout == torch.strided and not v.is_nested for v in (got, expected))
    if (
        dense
        and got.numel()
        and any(a != b for a, b, n in zip(got.stride(), expected.stride(), got.shape, strict=True) if n > 1)
    ):
        trial.notes.append("some outputs have other strides than the reference's")
