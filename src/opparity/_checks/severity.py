"""How much a failure matters. A gross one is `edge` only if extreme values cause it, and a mask is not extreme."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from opparity import _torch_private as private
from opparity._cases.case import Case, leaves
from opparity._cases.observation import Experiment
from opparity._cases.transforms import check_of
from opparity._cases.values import extreme, extreme_elements, made_ordinary, peek
from opparity._checks.outcome import DROPS_NAN, Mismatch
from opparity._core.vocabulary import Check, Severity

Retry = Callable[[Case], Mismatch | None]
"""Runs the subject and a live reference on the same signature with other values."""
_TAKES_MASK = re.compile(r"softmax|log(cum)?sumexp|attention|(?<!binary_)cross_entropy", re.IGNORECASE)
_MASKED_BELOW = -1e3
"""Low enough for float16's lowest value after attention has scaled it."""


def severity_of(mismatch: Mismatch, case: Case, retry: Retry | None, reference: Experiment | None = None) -> Severity:
    """`reference` stages a run of the live reference on this case, in which masks are followed."""
    if mismatch.small:
        return Severity.IMPRECISE
    if case.invalid is not None:
        return Severity.EDGE
    unusual = {name: values for name, spec in case.arguments.items() if extreme(values := peek(spec))}
    if case.huge or not unusual:
        return Severity.EDGE if unusual else Severity.WRONG
    # Where the reference itself gives NaN, the low values did not work as a mask.
    masks = () if mismatch.manner == DROPS_NAN else _masks(case, unusual, reference)
    suspects = {name: extreme_elements(values) for name, values in unusual.items()}
    suspects |= {name: suspects[name] & ~(unusual[name].double() < _MASKED_BELOW) for name in masks}
    suspects = {name: where for name, where in suspects.items() if where.any()}
    if not suspects:
        return Severity.WRONG
    if retry is None:
        harmless = all(_only_underflowed(unusual[name], where) for name, where in suspects.items())
        return Severity.WRONG if harmless and _is_ordinary(mismatch) else Severity.EDGE
    again = retry(case.map(lambda name, spec: made_ordinary(spec, suspects[name]) if name in suspects else spec))
    again = again and of_its_transform(again, case)
    return Severity.WRONG if again and again.kind == mismatch.kind and not again.small else Severity.EDGE


def of_its_transform(mismatch: Mismatch, case: Case) -> Mismatch:
    """Whatever goes wrong under a transform is filed under that transform's check."""
    if case.transform is None:
        return mismatch
    message = mismatch.message
    if case.transform.has_tangents:
        message = re.sub(r"^result\[1\]\[(\d+)\]", r"the tangent of output \1", message)
    return replace(mismatch, check=Check(check_of(case.transform)), message=message)


def _only_underflowed(values: torch.Tensor, where: torch.Tensor) -> bool:
    """Whether these elements are all tiny, in a tensor that is not tiny as a whole."""
    size = values.to(torch.complex128).abs()
    return bool((size[where] < 1).all() and (size[~where] > 0).any())


def _is_ordinary(mismatch: Mismatch) -> bool:
    return not extreme(torch.tensor([complex(value) for value in mismatch.values or ()], dtype=torch.complex128))


def _masks(case: Case, unusual: Mapping[str, torch.Tensor], reference: Experiment | None) -> set[str]:
    """The arguments whose very negative elements reach a softmax. If none can be watched, the case's name decides."""
    candidates = {name for name, values in unusual.items() if _holds_mask(values)}
    if candidates and reference is not None:
        staged = reference()
        following = _FollowingMasks({name: staged.tensors[name] for name in candidates})
        with contextlib.suppress(Exception), following:
            staged.run()
        if following.met_softmax:
            return following.masks
    return candidates & set(_maskable(case.op, list(case.arguments)))


def _holds_mask(values: torch.Tensor) -> bool:
    """Whether some elements are very negative, and none is as large the other way."""
    if not values.is_floating_point() or not values.numel():
        return False
    low, high = values.detach().double().aminmax()
    return bool(low < _MASKED_BELOW and high < -_MASKED_BELOW)


def _maskable(operator: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Attention's first three operands are the query, the key and the value."""
    if not _TAKES_MASK.search(operator):
        return ()
    return operands[3:] if "attention" in operator.lower() else operands


class _FollowingMasks(private.DispatchMode):
    """Follows very negative elements from the inputs to a softmax, which may be spelled as a sum after `exp`."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.masks: set[str] = set()
        self.met_softmax = False
        self._exponentiated: set[str] = set()
        self._origins = WeakTensorKeyDictionary({tensor: {name} for name, tensor in inputs.items()})

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = private.op_name(op).partition("::")[2], leaves((args, kwargs), torch.Tensor)
        self.met_softmax |= bool(_TAKES_MASK.search(name))
        self.masks |= self._origins_of(_maskable(name, operands))
        origins = self._origins_of(operands)
        if name in ("exp", "exp_", "exp2", "exp2_"):
            self._exponentiated |= origins
        elif name == "sum" and self._exponentiated:
            self.masks |= self._exponentiated
            self.met_softmax = True
        result = op(*args, **kwargs)
        for tensor in leaves(result, torch.Tensor) if origins else ():
            self._origins[tensor] = origins if _holds_mask(tensor) else set()
        return result

    def _origins_of(self, tensors: Sequence[torch.Tensor]) -> set[str]:
        return {name for tensor in tensors for name in self._origins.get(tensor, ())}
