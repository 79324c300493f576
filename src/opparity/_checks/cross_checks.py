"""Second opinions on eager, for faults that its float64 kernels share."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from opparity._aten.precision import inexact, is_float8, wide
from opparity._cases.case import Case, Tensor, substitute
from opparity._cases.observation import Observation, as_tensor, identical, outputs_of
from opparity._checks.assertions import value_mismatch
from opparity._checks.outcome import Mismatch
from opparity._checks.reference import LiveReference
from opparity._checks.trial import Trial
from opparity._core.vocabulary import Check
from opparity._reference.oracles import oracle_for


def consult(trial: Trial, check: Check) -> Mismatch | None:
    if trial.random or trial.subject.op is None or trial.case.program is not None or trial.case.transform:
        return None
    for basis, opinion in (("from the plain call", _plain_call), ("from NumPy", _numpy)):
        for slot, expected in opinion(trial).items():
            got = as_tensor(trial.got.seen.get(slot))
            if got is None or got.shape != expected.shape or inexact(got.dtype) != inexact(expected.dtype):
                continue
            expected = expected.to(wide(got.dtype))
            if deviation := trial.verdict(slot, got, expected).deviation:
                return value_mismatch(check, slot, deviation, basis)
    return None


def _plain_call(trial: Trial) -> Observation:
    """The in-place and `out=` forms must give what the function returns."""
    if trial.case.form not in ("inplace", "out"):
        return {}
    try:
        plain = LiveReference(trial.subject, _as_function(trial.case), trial.reference.convention)
    except Exception:
        return {}
    pairs = [
        (as_tensor(value), as_tensor(trial.got.seen.get(slot))) for slot, value in plain.eager.of_kind("output").items()
    ]
    # An in-place call converts the result to its receiver's dtype, which is not a fault.
    if any(a is None or b is None or a.dtype != b.dtype for a, b in pairs) or all(identical(a, b) for a, b in pairs):  # type: ignore[arg-type]
        return {}
    return {
        slot: value
        for slot, value in oracle_for(plain.experiment, trial.grants, plain.eager.seen).values.items()
        if slot.kind == "output"
    }


def _numpy(trial: Trial) -> Observation:
    """Only on ordinary inputs: elsewhere the two libraries have conventions of their own."""
    assert trial.subject.op is not None
    case, function = _as_function(trial.case), trial.subject.op.numpy
    dtypes = {tensor.dtype for tensor in case.tensors.values() if tensor.inexact}
    # The oracle rounds an intermediate in float8, and NumPy would not.
    if function is None or case.producer or len(dtypes) > 1 or any(map(is_float8, dtypes)):
        return {}
    if trial.evidence.extreme_inputs:
        return {}
    values = iter(trial.reference.values[name] for name in case.arguments)

    def array(spec: Tensor) -> np.ndarray:
        return next(values).to(wide(spec.dtype), copy=True).numpy()

    args, kwargs = substitute((case.args, case.kwargs), Tensor, array)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = outputs_of(function(*args, **kwargs))
    except (TypeError, ValueError, IndexError, NotImplementedError):
        # The one-line references take only the arguments and dtypes that NumPy has.
        return {}
    tensors = {slot: as_tensor(value) for slot, value in results.items()}
    same_kind = {
        slot: tensor
        for slot, tensor in tensors.items()
        if tensor is not None and isinstance(got := trial.got.seen.get(slot), torch.Tensor) and _comparable(tensor, got)
    }
    return same_kind


def _comparable(opinion: torch.Tensor, got: torch.Tensor) -> bool:
    """NumPy computes on small integers in half or single precision, and promotes integers in its own way."""
    return opinion.dtype == wide(got.dtype)


def _as_function(case: Case) -> Case:
    kwargs = {name: value for name, value in case.kwargs.items() if name != "out"}
    return replace(case, form="function", kwargs=kwargs, backward=None)
