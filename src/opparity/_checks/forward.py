"""The `forward` and `layout` checks: the outputs are the reference's, whatever the strides of the inputs."""

from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import dtype_name
from opparity._cases.observation import Observation, Slot, as_tensor, is_numpy
from opparity._checks import cross_checks
from opparity._checks.assertions import fact_mismatch, source
from opparity._checks.outcome import LEFT_WIDE, SINGLE_PRECISION, Mismatch
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check

_IN_FLOAT32 = {torch.float16: LEFT_WIDE, torch.bfloat16: LEFT_WIDE, torch.float64: SINGLE_PRECISION}
_COMPARABLE = (type(None), bool, int, str, bytes, torch.dtype)


def outputs(trial: Trial) -> Mismatch | None:
    check = Check.LAYOUT if trial.case.strided else Check.FORWARD
    got, expected = trial.got.of_kind("output"), trial.eager.of_kind("output")
    if got.keys() != expected.keys():
        return _structure(check, got, expected)
    numeric: Observation = {}
    for slot, value in got.items():
        if mismatch := describe_difference(trial, check, slot, value, expected[slot]):
            return mismatch
        if isinstance(value, torch.Tensor | float | complex) or is_numpy(value):
            numeric[slot] = value
            _note_strides(trial, value, expected[slot])
    mismatch = trial.compare(check, numeric)
    return mismatch or (cross_checks.consult(trial, check) if trial.plain_eager else None)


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
    )
    if mine.dtype != theirs.dtype and (strict or _category(mine.dtype) != _category(theirs.dtype)):
        shown = dtype_name(mine.dtype), dtype_name(theirs.dtype)
        mismatch = fact_mismatch(check, "dtype", f"dtype of {name}", *shown, f"{read}.dtype", str(theirs.dtype))
        return replace(mismatch, manner=_IN_FLOAT32.get(theirs.dtype, "") * (mine.dtype == torch.float32))
    return None


def _difference_of_objects(trial: Trial, check: Check, slot: Slot, got: Any, expected: Any) -> Mismatch | None:
    read = source(slot)
    if isinstance(expected, _COMPARABLE) and isinstance(got, _COMPARABLE):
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
    def listed(values: Observation) -> str:
        return ", ".join(map(str, list(values)[:6])) + ", ..." * (len(values) > 6) or "nothing"

    proof = (
        "def leaves(value):",
        "    value = vars(value) if hasattr(value, '__dataclass_fields__') else value",
        "    value = dict(enumerate(value)) if isinstance(value, (tuple, list)) else value",
        "    return [(k, *p) for k in value for p in leaves(value[k])] if hasattr(value, 'keys') else [()]",
        f"assert len(leaves(result)) == {len(expected)}, leaves(result)",
        "try:",
        *(f"    assert leaves({source(slot)}) == [()], leaves(result)" for slot in list(expected)[:6]),
        "except (LookupError, TypeError, AttributeError):",
        "    raise AssertionError(leaves(result)) from None",
    )
    return Mismatch(
        check, "structure", f"got {listed(got)}; expected {listed(expected)}", proof if expected else proof[:5]
    )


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
