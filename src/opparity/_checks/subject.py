"""What is being checked, and what it is checked against."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases import given, tree
from opparity._cases.case import Case, Tensor, leaves
from opparity._catalog.op import USER, Op
from opparity._checks import flags as switches
from opparity._checks import pairing
from opparity._checks.captured import Captured
from opparity._checks.compiled import Compilation
from opparity._core.errors import UsageError
from opparity._models.files import Binding
from opparity._torch_private import compilers

Function = Callable[..., Any]


@dataclass(frozen=True)
class Contract:
    """What a subject with inputs of its own does not promise, apart from `only`."""

    overwrites: frozenset[str] = frozenset()
    """The tensors of the case that it may leave changed."""
    backward_once: bool = False

    def applied(self, case: Case) -> Case:
        """Autograd lets a subject overwrite an input that takes a gradient only if that is a copy."""
        overwrites = any(case.tensors[name].requires_grad for name in self.overwrites)
        return replace(case, producer="clone") if overwrites else case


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
    contract: Contract = field(default_factory=Contract)
    objects: Sequence[Any] = ()
    reference_state: Mapping[str, Tensor] = field(default_factory=dict)
    """A reference module's tensors, each under the name of its partner in the subject."""
    reference_names: Mapping[str, str] = field(default_factory=dict)
    """Those names, by the reference's own."""
    captured: Captured = field(default_factory=Captured)
    compilation: Compilation = field(default_factory=Compilation)
    flags: switches.Flags = field(default_factory=switches.default_dtype)
    """What the subject's file, or its caller, has set for it."""
    notes: tuple[str, ...] = ()
    made_with: tuple[Any, ...] | None = None
    """The constructor's arguments, if its file defines a class and no instance."""
    binding: Binding | None = None
    """Set if it is a model file, which runs in its own runtime whatever the target is."""
    ways_that_worked: set[int] = field(default_factory=set)
    """Of the ways to hand the reference its arguments, by position, those in which it has taken a call."""
    calls: dict[Any, Any] = field(default_factory=dict)
    """The latest calls that hold no state, which the draws of one signature share."""

    @property
    def own_reference(self) -> bool:
        """Whether both sides run the same code. The reference of a compiled subject is its eager self."""
        return self.reference is self.function and not self.compilation.seen

    @property
    def user_reference(self) -> bool:
        return self.reference is not self.function and not self.torch_reference

    @functools.cached_property
    def torch_reference(self) -> bool:
        """Whether the reference is PyTorch's own operator."""
        return self.op is not None and self.op.family != USER and self.reference is self.op.function

    @functools.cached_property
    def is_catalog_op(self) -> bool:
        return self.op is not None and self.function is self.op.function

    def against_itself(self) -> "Subject":
        return replace(self, reference=self.function)

    def ambient(self) -> contextlib.AbstractContextManager[None]:
        """Puts the subject's flags in force for a block, and undoes whatever the block sets."""
        only_torch = self.torch_reference and self.is_catalog_op and not self.flags
        return contextlib.nullcontext() if only_torch else switches.in_force(self.flags)

    def restore(self) -> None:
        """Undo what a run did to the tensors that the functions close over."""
        self.captured.restore()

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        """Of a user's implementation, which may take fewer arguments than the operator does."""
        if self.op is None or self.is_catalog_op:
            return None
        try:
            return signature_of(self.function)
        except (TypeError, ValueError):
            return None


def _is_autograd_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def signature_of(function: Function) -> inspect.Signature:
    """A module and an autograd function's `apply` take anything, and pass it on to `forward`."""
    owner: Any = getattr(function, "__self__", None)
    if _is_autograd_function(owner) and function.__name__ == "apply":
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return inspect.signature(functools.partial(owner.forward, None) if takes_context else owner.forward)
    function = compiled[0] if (compiled := compilers.compiled_parts(function)) else function
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)


def for_op(
    op: Op, impl: Function | None = None, reference: Function | None = None, only: Function | None = None
) -> Subject:
    _require_callable(impl=impl, reference=reference, only=only)
    impl = op.impl if impl is None else impl
    function = op.function if impl is None else impl
    reference = op.function if reference is None else reference
    return Subject(op.name, function, reference, op, only=only, captured=Captured((impl, {}), (reference, {})))


def for_inputs(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Function | None,
    seed: int,
    name: str | None = None,
) -> Subject:
    if not callable(function):
        raise UsageError(
            f"The subject must be a function, a module or the path of a model file, not {type(function).__name__}."
        )
    _require_callable(subject=function, reference=reference)
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise UsageError(f"kwargs must map names to arguments, not be {kwargs!r}.")
    name = name or private.custom_operator_name(function) or getattr(function, "__name__", type(function).__name__)
    case, objects = given.describe(name, args, kwargs, state_of(function), seed)
    reference = function if reference is None or reference == function else reference
    mine, theirs = state_of(function), state_of(reference)
    captured = Captured((function, mine), (reference, theirs))
    subject = Subject(name, function, reference, case=case, objects=objects, captured=captured)
    if reference is function or not (mine or theirs):
        return subject

    def effects() -> tuple[pairing.Effects, pairing.Effects]:
        return _effects(subject, function, args, kwargs), _effects(subject, reference, args, kwargs)

    pairs = pairing.pair(mine, theirs, effects)
    names = {own: pairs.get(own, f"reference.{own}" if own in mine else own) for own in theirs}
    state = given.describe(name, (), {}, {names[own]: tensor for own, tensor in theirs.items()}, seed)[0].state
    notes = tuple(pairing.notes(mine, theirs, pairs))
    return replace(subject, reference_state=state, reference_names=names, notes=notes)


def with_contract(subject: Subject, only: Function | None, overwrites: Any, backward_once: Any) -> Subject:
    """The subject with what it does not promise. `overwrites` has positions or names of its arguments."""
    _require_callable(only=only)
    assert subject.case is not None
    case, names = subject.case, iter(subject.case.arguments)
    places: list[tuple[int | str, Any]] = [*enumerate(case.args), *case.kwargs.items()]
    held = {place: [next(names) for _ in leaves(value, Tensor)] for place, value in places}
    with contextlib.suppress(TypeError, ValueError):
        parameters = signature_of(subject.function).parameters.values()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        held |= {name: held[position] for position, name in enumerate(positional[: len(case.args)])}
    wanted = list(overwrites) if isinstance(overwrites, list | tuple | set | frozenset) else [overwrites]
    for place in wanted:
        if not (isinstance(place, int | str) and held.get(place)):
            choices = ", ".join(repr(key) for key, tensors in held.items() if tensors)
            raise UsageError(f"overwrites takes positions or names of tensor arguments ({choices}), not {place!r:.80}.")
    written = frozenset(name for place in wanted for name in held[place])
    return replace(subject, only=only, contract=Contract(written, bool(backward_once)))


def _effects(subject: Subject, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> pairing.Effects:
    """From one call of a copy of the module. Empty if that fails, which the checks will then report."""
    before = state_of(function)
    try:
        with torch.inference_mode(False), subject.ambient(), torch.random.fork_rng([]), compilers.uncompiled():
            device = next(iter(before.values())).device
            memo = {id(tensor): tensor.detach().to(device, copy=True) for tensor in tree.tensors_in((args, kwargs))}
            twin = copy_of(function, {})
            torch.default_generator.manual_seed(0)
            outputs = tree.tensors_in(twin(*copy.deepcopy(args, memo), **copy.deepcopy(kwargs, memo)))
            torch.default_generator.manual_seed(0)
            weighted = [(y * torch.randn(y.shape).to(y.device)).sum().real for y in outputs if y.requires_grad]
            torch.autograd.backward(weighted, inputs=[t for t in state_of(twin).values() if t.requires_grad] or None)
            state = state_of(twin)
            after = {name: tensor.detach().to("cpu", torch.complex128) for name, tensor in state.items()}
            return after | {name: after[name] + t.grad.cpu() for name, t in state.items() if t.grad is not None}
    except Exception:
        return {}
    finally:
        subject.restore()


def module_of(function: Function) -> torch.nn.Module | None:
    """The module whose state the function runs on: itself, or the owner of a bound method, compiled or not."""
    if inspect.isfunction(function) and (compiled := compilers.compiled_parts(function)):
        function = compiled[0]
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, torch.nn.Module) else None


def copy_of(function: Function, memo: dict[int, Any]) -> Function:
    """The function on a private copy of its module. `memo` has what replaces the module's tensors, by their ids."""
    module = module_of(function)
    assert module is not None
    for part in module.modules():
        derived = (value for value in vars(part).values() if isinstance(value, torch.Tensor) and not value.is_leaf)
        memo |= {id(value): value.detach().clone() for value in derived}
    twin = compilers.copy_module(module, memo)
    if function is module:
        return twin
    method = getattr(twin, function.__name__)
    needs_compiling = compilers.compiled_parts(function) and not compilers.compiled_parts(method)
    return compilers.compiled_like(function, method) if needs_compiling else method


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
