"""What is being checked, and what it is checked against."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opparity._cases import given
from opparity._cases.case import Case, Tensor
from opparity._cases.observation import identical
from opparity._catalog.op import USER, Op
from opparity._checks import flags as switches
from opparity._core.errors import UsageError

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    function: Function
    reference: Function
    """The same object as `function` when the subject is its own reference."""
    op: Op | None = None
    """The catalog entry that generates the inputs, unless the user gave them."""
    case: Case | None = None
    """The inputs that the user gave."""
    only: Callable[..., bool] | None = None
    objects: Sequence[Any] = ()
    reference_state: Mapping[str, Tensor] = field(default_factory=dict)
    captured: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """Tensors that the functions close over, each with its original values."""
    flags: switches.Flags = field(default_factory=switches.default_dtype)
    """What the subject's file, or its caller, has set for it."""
    notes: tuple[str, ...] = ()

    @property
    def own_reference(self) -> bool:
        return self.reference is self.function

    @property
    def user_reference(self) -> bool:
        return not self.own_reference and not self.torch_reference

    @property
    def torch_reference(self) -> bool:
        """Whether the reference is PyTorch's own operator."""
        return self.op is not None and self.op.family != USER and self.reference is self.op.function

    @property
    def is_catalog_op(self) -> bool:
        return self.op is not None and self.function is self.op.function

    def against_itself(self) -> "Subject":
        return replace(self, reference=self.function)

    def ambient(self) -> contextlib.AbstractContextManager[None]:
        """Puts the subject's flags in force for a block, and undoes whatever the block sets."""
        return switches.in_force(self.flags)

    def restore(self) -> None:
        """Undo what a run did to the tensors that the functions close over."""
        for tensor, original in self.captured:
            if not identical(tensor.detach(), original):
                tensor.detach().copy_(original)

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        """Of a user's implementation, which may take fewer arguments than the operator does."""
        if self.op is None or self.is_catalog_op:
            return None
        try:
            return _signature(self.function)
        except (TypeError, ValueError):
            return None


def _is_autograd_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _signature(function: Function) -> inspect.Signature:
    """A module and an autograd function's `apply` take anything, and pass it on to `forward`."""
    owner: Any = getattr(function, "__self__", None)
    if _is_autograd_function(owner) and function.__name__ == "apply":
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return inspect.signature(functools.partial(owner.forward, None) if takes_context else owner.forward)
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)


def for_op(
    op: Op, impl: Function | None = None, reference: Function | None = None, only: Function | None = None
) -> Subject:
    _require_callable(impl=impl, reference=reference, only=only)
    impl = op.impl if impl is None else impl
    function = op.function if impl is None else impl
    reference = op.function if reference is None else reference
    return Subject(op.name, function, reference, op, only=only, captured=_captured(impl, reference))


def for_inputs(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Function | None,
    seed: int,
    name: str | None = None,
) -> Subject:
    if not callable(function):
        raise UsageError(f"The subject must be a function or a module, not {type(function).__name__}.")
    _require_callable(subject=function, reference=reference)
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise UsageError(f"kwargs must map names to arguments, not be {kwargs!r}.")
    name = name or getattr(function, "__name__", type(function).__name__)
    case, objects = given.describe(name, args, kwargs, state_of(function), seed)
    reference = function if reference is None or reference == function else reference
    theirs = {} if reference is function else given.describe(name, (), {}, state_of(reference), seed)[0].state
    return Subject(name, function, reference, None, case, None, objects, theirs, _captured(function, reference))


def module_of(function: Function) -> torch.nn.Module | None:
    """The module whose state the function runs on: itself, or the owner of a bound method."""
    owner = getattr(function, "__self__", function) if inspect.ismethod(function) else function
    return owner if isinstance(owner, torch.nn.Module) else None


def state_of(function: Function) -> dict[str, torch.Tensor]:
    module = module_of(function)
    if module is None:
        return {}
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    if lazy := [name for name, tensor in state.items() if torch.nn.parameter.is_lazy(tensor)]:
        raise UsageError(f"The module's {lazy[0]} is not initialised yet. Call the module once before checking it.")
    return {name: tensor for name, tensor in state.items() if given.is_dense(tensor)}


def _require_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise UsageError(f"{name} must be callable, not {type(function).__name__}.")
        if _is_autograd_function(function):
            raise UsageError(f"{function.__name__} is an autograd.Function. Give {function.__name__}.apply instead.")


def _captured(*functions: Function | None) -> list[tuple[torch.Tensor, torch.Tensor]]:
    seen: set[int] = set()
    found = (
        t
        for function in functions
        if function is not None and not module_of(function)
        for t in _reachable(function, seen, 4)
    )
    return [
        (tensor, tensor.detach().clone()) for tensor in found if given.is_dense(tensor) and not tensor.requires_grad
    ]


def _reachable(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    if id(value) in seen or depth == 0:
        return
    seen.add(id(value))
    inner: Sequence[Any] = ()
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.buffers()
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inner = [value.__self__]
    elif inspect.isfunction(value) and not (value.__module__ or "").startswith(("torch.", "opparity.")):
        try:
            variables = inspect.getclosurevars(value)
        except ValueError:
            return
        inner = [*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ())]
    elif isinstance(value, list | tuple | dict) and len(value) <= 1000:
        inner = list(value.values() if isinstance(value, dict) else value)
    for item in inner:
        yield from _reachable(item, seen, depth - 1)
