"""Changes to a case, shared by the shrinker and by ablation. An edit that does not apply returns None."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Backward, Case, Drawn, Tensor, substitute
from opparity._cases.values import allows, values_of, with_values

Edit = Callable[[Case], Case | None]
Change = Callable[[torch.Tensor], torch.Tensor]


def contiguous(name: str) -> Edit:
    def edit(case: Case) -> Case | None:
        if name not in case.tensors:
            return None
        spec = case.tensors[name]
        plain = replace(with_values(spec, values_of(spec)).laid_out("contiguous"), storage=None)
        return case.map(lambda key, tensor: plain if key == name else tensor)

    return edit


def without_keyword(name: str) -> Edit:
    """Of the call, or else of the module's constructor."""

    def rest(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in kwargs.items() if key != name}

    def edit(case: Case) -> Case:
        if name in case.kwargs or (made := case.construction) is None:
            return replace(case, kwargs=rest(case.kwargs))
        return replace(case, construction=replace(made, kwargs=rest(made.kwargs)))

    return edit


def replicated(name: str) -> Edit:
    return lambda case: replace(case, placement={key: where for key, where in case.placement.items() if key != name})


def without_gradient(name: str) -> Edit:
    def edit(case: Case) -> Case | None:
        if name not in case.tensors:
            return None
        return case.with_tensor(name, replace(case.tensors[name], requires_grad=False))

    return edit


def without_backward(case: Case) -> Case:
    plain = case.map(lambda _, tensor: replace(tensor, requires_grad=False))
    return replace(plain, backward=None, history=tuple(map(without_backward, case.history)))


def with_history_alike(old: Case, new: Case) -> Case:
    """Earlier calls that all had the old shapes get the new ones, so that the size still never changes."""
    if any(call.arguments[name].shape != spec.shape for call in old.history for name, spec in old.arguments.items()):
        return new

    def resized(name: str, spec: Tensor) -> Tensor:
        shape = new.tensors[name].shape
        return spec if shape == spec.shape else with_values(spec, cropped(values_of(spec), shape, [0] * spec.ndim))

    return replace(new, history=tuple(call.map(resized) for call in old.history))


def with_backward(**fields: Any) -> Edit:
    return lambda case: replace(case, backward=replace(case.backward or Backward(), **fields))


def setting(**fields: Any) -> Edit:
    return lambda case: replace(case, **fields)


def in_dtype(old: Sequence[torch.dtype], new: torch.dtype) -> Edit:
    """Convert the tensors of some dtypes, keeping their values as far as they fit. Indices stay as they are."""

    def convert(_: str, tensor: Tensor) -> Tensor:
        kept = tensor.dtype not in old or is_index(tensor)
        return tensor if kept else with_values(tensor, converted(values_of(tensor), new))

    def edit(case: Case) -> Case | None:
        changed = case.map(convert)
        pairs = zip(case.tensors.values(), changed.tensors.values(), strict=True)
        spoiled = any(a is not b and not b.domain.structure and not allows(b.domain, values_of(b)) for a, b in pairs)
        return None if spoiled else changed

    return edit


def converted(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (values.real if values.is_complex() and not dtype.is_complex else values).to(dtype)


def is_index(tensor: Tensor) -> bool:
    return not tensor.inexact and (tensor.domain.structure is not None or tensor.domain.high < 2**31)


def with_integers(case: Case, old: int, new: int) -> Case:
    """Change a length where the call or a step spells it out, as a norm's shape does."""

    def renew(call: Any) -> Any:
        args, kwargs = substitute((call.args, call.kwargs), int, lambda n: new if n == old and type(n) is int else n)
        return replace(call, args=args, kwargs=kwargs)

    program = case.program and replace(case.program, steps=tuple(map(renew, case.program.steps)))
    return replace(renew(case), program=program)


def revalued(name: str, change: Change) -> Edit:
    """Change one tensor's values, if its operator would still accept them."""

    def edit(case: Case) -> Case | None:
        spec = case.tensors.get(name)
        if spec is None or spec.numel == 0 or (spec.storage is not None and spec.given is not None):
            return None
        values = change(values_of(spec)).to(spec.dtype)
        return case.with_tensor(name, with_values(spec, values)) if allows(spec.domain, values) else None

    return edit


def redrawn(case: Case) -> Case:
    """With fresh normal values in every floating-point argument that is free to have them."""
    numbers = itertools.count()

    def redraw(name: str, tensor: Tensor) -> Tensor:
        fixed = name not in case.arguments or tensor.storage is not None or tensor.domain.structure == "constant"
        return tensor if fixed or not tensor.inexact else replace(tensor, values=Drawn("normal", next(numbers)))

    return case.map(redraw)


def cropped(values: torch.Tensor, shape: Sequence[int], focus: Sequence[int]) -> torch.Tensor:
    """A window of this shape around `focus`. Axes are matched from the right."""
    while values.ndim > len(shape):
        values, focus = values.select(0, focus[0]), focus[1:]
    values = values.reshape((1,) * (len(shape) - values.ndim) + tuple(values.shape))
    focus = (0,) * (len(shape) - len(focus)) + tuple(focus)
    for axis, (size, centre) in enumerate(zip(shape, focus, strict=True)):
        have = values.size(axis)
        if size > have:
            values = values.index_select(axis, torch.arange(size) % have)
        else:
            values = values.narrow(axis, min(max(centre - size // 2, 0), have - size), size)
    return values
