"""Finds the one ATen call inside a composite that accounts for its wrong value.

On a target, a call is the culprit if the reference goes wrong in the same way once it is handed the target's result for
that call. In plain eager, it is one whose float64 result puts the reference right. Decompositions are followed, since
compilers and exporters follow them too, and the innermost culprit counts. Sharded cases have a search of their own.
"""

import cmath
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten.precision import wide
from opparity._cases import given
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, leaves, substitute
from opparity._cases.observation import as_tensor, identical
from opparity._catalog import lookup
from opparity._checks import subject as subjects
from opparity._checks.graph import Graph
from opparity._checks.outcome import Failure
from opparity._checks.reference import CallConvention, LiveReference
from opparity._checks.repro_helpers import scaled_copy
from opparity._checks.subject import Subject
from opparity._core.known import DEATHS
from opparity._explain import kernels
from opparity._targets.base import Target
from opparity._targets.eager import is_plain_eager
from opparity._targets.frameworks.adapter import Framework

_DEEPEST, _MOST_CALLS = 3, 16
_CLOSE = 0.1
"""The share of the error that a culprit may leave unexplained."""
Path = tuple[int, ...]
"""A call's number in the reference, then its number in each decomposition on the way to it."""


@dataclass(frozen=True)
class Culprit:
    kernel: str
    dtype: torch.dtype | None
    operands: str
    """`nan` or `inf` if they hold one."""
    inner: str | None
    """The operator's name, unless it is all that the case calls."""
    single_precision: bool = False
    """Its float64 result is off by no more than float32's rounding, which the rest of the case amplifies."""


@dataclass(frozen=True)
class _Call:
    path: Path
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def culprit_of(subject: Subject, failure: Failure, target: Target) -> Culprit | None:
    """None if no single call accounts for it, as when the fault lies in a fusion."""
    if not can_have_culprit(failure):
        return None
    try:
        with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(False):
            reference = LiveReference(subject, failure.ran, CallConvention())
            if failure.ran.placement:
                return _on_ranks(subject, reference, target)
            return _search(reference, failure, None if is_plain_eager(target) else target)
    except Exception:
        return None


def can_have_culprit(failure: Failure) -> bool:
    if failure.random or failure.ran.huge or failure.ran.transform or failure.ran.history:
        return False
    mismatch = failure.mismatch
    if failure.ran.placement:
        return mismatch.symptom not in DEATHS
    return mismatch.values is not None or mismatch.symptom == "output value"


def _on_ranks(subject: Subject, reference: LiveReference, target: Target) -> Culprit | None:
    # Only this target needs DTensor, which is slow to import.
    from opparity._explain import sharding

    if (found := sharding.first_astray(subject, reference, target)) is None:
        return None
    staged = reference.experiment()
    with _Listing((), 1) as listing:
        staged.run()
    name, kernel = found
    return Culprit(kernel, None, "", name if len(listing.calls or listing.views) > 1 else None)


def _search(reference: LiveReference, failure: Failure, target: Target | None) -> Culprit | None:
    staged = reference.experiment()
    with _Listing((), _DEEPEST if target else 1) as listing:
        staged.run()
    calls = sorted(listing.calls or listing.views, key=lambda call: -len(call.path))[-_MOST_CALLS:]
    outermost = [call for call in calls if len(call.path) == 1]
    whole = _named(outermost[0], whole=True) if len(outermost) == 1 and _is_whole(failure) else None
    # An error that shows only over many elements or draws has no one value to follow.
    if (whole and len(calls) == 1) or failure.mismatch.values is None:
        return whole
    for call, other in _candidates(calls, failure.ran.dtype, target):
        if other is not None and _differs(call.result, other):
            staged = reference.experiment()
            with _Swapping(call.path, other):
                if _moved(reference.eager.seen, staged.run(), failure, towards_got=target is not None):
                    culprit = _named(call, whole=len(outermost) == 1 and call is outermost[0])
                    return replace(culprit, single_precision=_within_single_precision(call.result, other))
    return whole


def _candidates(calls: list[_Call], dtype: torch.dtype | None, target: Target | None) -> Iterable[tuple[_Call, Any]]:
    """Each call with its other result, innermost first. A decomposition widens half precision, and a target may not."""
    if target is None:
        return [(call, _in_float64(call)) for call in calls]
    if dtype in (torch.float16, torch.bfloat16):
        narrow = [found for call in calls if len(call.path) > 1 and (found := _narrowed(call, dtype))]
        calls = sorted([*calls, *narrow], key=lambda call: -len(call.path))
    return zip(calls, _on_target(calls, target), strict=True)


def _narrowed(call: _Call, dtype: torch.dtype) -> _Call | None:
    """With eager's result in that dtype, so that an overflow which any kernel would have is not blamed on it."""
    if all(tensor.dtype != torch.float32 for tensor in leaves(call.args, torch.Tensor)):
        return None
    args = substitute(call.args, torch.Tensor, lambda t: t.to(dtype) if t.dtype == torch.float32 else t)
    try:
        return replace(call, args=args, result=call.op(*_copied(args), **call.kwargs))
    except RuntimeError:
        return None


def _is_whole(failure: Failure) -> bool:
    """Whether the case is one call and no more, so that there is nothing to try."""
    return failure.ran.backward is None and failure.ran.producer is None and failure.ran.program is None


def _named(call: _Call, whole: bool) -> Culprit:
    tensors = leaves((call.args, call.kwargs), torch.Tensor)
    dtypes = sorted((t.dtype for t in tensors), key=lambda dtype: not (dtype.is_floating_point or dtype.is_complex))
    wider = [tensor.to(wide(tensor.dtype)) for tensor in tensors]
    held = "nan" if any(t.isnan().any() for t in wider) else "inf" if any(t.isinf().any() for t in wider) else ""
    kernel = kernels.described(call.op, call.args, call.kwargs)
    return Culprit(kernel, next(iter(dtypes), None), held, None if whole else private.op_name(call.op))


class _Listing(private.DispatchMode):
    def __init__(self, path: Path, depth: int) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.views: list[_Call] = []
        self._path, self._depth, self._count = path, depth, 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        path = (*self._path, self._count)
        self._count += 1
        pure = private.functional_form(op) or op
        if not private.op_name(op).startswith("aten::") or kernels.is_idle(op, args, kwargs):
            result = op(*args, **kwargs)
            if op.is_view and kernels.name_of(op) != "detach":
                self.views.append(_Call(path, op, _copied(args), kwargs, _copied(result)))
            return result
        own, keywords = _copied(args), _copied(private.without_outs(op, kwargs))
        result = op(*args, **kwargs)
        self.calls.append(_Call(path, pure, own, keywords, _copied(result)))
        if len(path) < self._depth and (decomposition := private.decomposition(pure)):
            # Decompositions are written for tracing, and reject some real calls.
            with contextlib.suppress(Exception):
                listing = _Listing(path, self._depth)
                _decomposed(decomposition, own, keywords, listing)
                self.calls += listing.calls
        return result


class _Swapping(private.DispatchMode):
    """Gives the call at the end of `path` another result."""

    def __init__(self, path: Path, result: Any) -> None:
        super().__init__()
        self._path, self._result, self._count = path, result, 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mine = self._count == self._path[0]
        self._count += 1
        if not mine:
            return op(*args, **kwargs)
        others = self._result
        if len(self._path) > 1:
            decomposition, inside = private.decomposition(private.functional_form(op) or op), self._path[1:]
            others = _decomposed(decomposition, args, private.without_outs(op, kwargs), _Swapping(inside, self._result))
        result = op(*args, **kwargs)
        for tensor, other in zip(_tensors(result), _tensors(others), strict=False):
            if tensor.shape == other.shape:
                tensor.copy_(other)
        return result


def _decomposed(decomposition: Any, args: Any, kwargs: Any, mode: private.DispatchMode) -> Any:
    args, kwargs = _copied((args, kwargs))
    with mode:
        return decomposition(*args, **kwargs)


def _on_target(calls: Sequence[_Call], target: Target) -> list[Any]:
    """Each call's result, or None if the target does not take it."""
    try:
        if len(calls) <= target.batch_size:
            return list(_in_one_graph(calls, target))
    except Exception:
        if len(calls) == 1:
            return [None]
    return [*_on_target(calls[: len(calls) // 2], target), *_on_target(calls[len(calls) // 2 :], target)]


def _in_one_graph(calls: Sequence[_Call], target: Target) -> Iterator[list[torch.Tensor | None]]:
    members = [(part, case, InputBuffers.of(case)) for part, case in (_as_subject(call, target) for call in calls)]
    runs = Graph(target, members).run([material for *_, material in members], [{} for _ in members], 0) if calls else []
    for run in runs:
        yield [as_tensor(value) for value in run.of_kind("output").values()]


def _as_subject(call: _Call, target: Target) -> tuple[Subject, Case]:
    """Another framework has no ATen, so it gets the catalog's operator of the same name. Raises if there is none."""
    if isinstance(target, Framework):
        name = re.sub(r"^(special|linalg|fft)_", r"\1.", private.op_name(call.op).removeprefix("aten::").lstrip("_"))
        entry = lookup.native().get(name) or lookup.native()[f"nn.functional.{name}"]
        return subjects.for_op(entry), given.describe(entry.name, call.args, call.kwargs, {}, 0)[0]
    kwargs = substitute(call.kwargs, torch.device, lambda _: torch.device(target.device))
    part = subjects.for_inputs(_calling(call.op), call.args, kwargs, None, 0, "part")
    assert part.case is not None
    return part, part.case


def _calling(op: Any) -> Any:
    """In the form that a user's code holds, which an exporter may translate by a rule of its own."""
    name = private.op_name(op).removeprefix("aten::")
    outer = getattr(torch.ops.aten, name.removesuffix("_forward"), op) if name.endswith("_forward") else op
    return lambda *args, **kwargs: outer(*args, **kwargs)


def _in_float64(call: _Call) -> Any:
    args, kwargs = substitute((call.args, call.kwargs), torch.Tensor, lambda t: t.to(wide(t.dtype)).contiguous())
    try:
        return call.op(*_copied(args), **substitute(kwargs, torch.dtype, wide))
    except Exception:
        return None


def _differs(result: Any, other: Any) -> bool:
    pairs = zip(_tensors(result), _tensors(other), strict=False)
    return any(a.shape == b.shape and not identical(a, b.to(a.dtype)) for a, b in pairs)


def _within_single_precision(result: Any, other: Any) -> bool:
    pairs = list(zip(_tensors(result), _tensors(other), strict=False))
    double = all(a.dtype == b.dtype == torch.float64 and a.shape == b.shape for a, b in pairs)
    return double and all(torch.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs)


def _moved(before: Mapping[Any, Any], after: Mapping[Any, Any], failure: Failure, towards_got: bool) -> bool:
    """Whether the worst element of the failure went from one of its two values to the other."""
    mismatch = failure.mismatch
    got, expected = map(complex, mismatch.values or ())
    goal, start = (got, expected) if towards_got else (expected, got)

    def arrived(value: Any) -> bool:
        tensor = as_tensor(value)
        if tensor is None or tuple(tensor.shape) != mismatch.shape:
            return False
        number = complex(tensor[mismatch.index].item())
        if not cmath.isfinite(goal):
            return number == goal or (cmath.isnan(goal) and cmath.isnan(number))
        return abs(number - goal) <= _CLOSE * (abs(start - goal) if cmath.isfinite(start) else abs(goal))

    slots = [mismatch.slot] if mismatch.slot in after else after
    return any(arrived(after[slot]) and not arrived(before.get(slot)) for slot in slots)


def _tensors(result: Any) -> list[torch.Tensor]:
    return leaves([tuple(result) if isinstance(result, tuple) else result], torch.Tensor)


def _copied(value: Any) -> Any:
    """With the same strides, since a fault may need them."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return scaled_copy(tensor.detach().resolve_conj().resolve_neg())

    return substitute(tuple(value) if isinstance(value, tuple) else value, torch.Tensor, copy)
