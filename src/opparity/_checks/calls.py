"""A case as a module that takes only tensors, in a form that tracers can follow."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from opparity._cases.case import Case, Construction, Opaque, Record, Step, Tensor, Var, substitute
from opparity._catalog import lookup
from opparity._checks import wrappers
from opparity._checks.subject import Function, copy_of, module_of, state_of
from opparity._targets.base import Unsupported

Builder = Callable[[Sequence[Any]], Any]


class CallForm(NamedTuple):
    looped: bool = False
    """A loop stands in for `vmap`."""
    bare: bool = False
    """A transform that stands around a compiled function is left out."""
    takes_scalars: bool = False
    """The Python numbers are passed after the tensors, so that they can change from call to call."""


_PLAIN = CallForm()


class Call(torch.nn.Module):
    def __init__(
        self,
        function: Function,
        case: Case,
        objects: Sequence[Any],
        defined_part: Function | None = None,
        form: CallForm = _PLAIN,
    ) -> None:
        super().__init__()
        self.owner = module_of(function)
        self.function = _spelled(function, case, defined_part)
        self.takes_scalars, arguments = form.takes_scalars, (case.args, case.kwargs)
        if form.takes_scalars:
            positions = itertools.count(len(case.arguments))
            arguments = substitute(arguments, (int, float), lambda _: Var(next(positions)))
        self.build = _builder(arguments, iter(range(len(case.arguments))), objects)
        around = case.transform and not (form.bare and case.transform.outside) and case.transform
        self.transformed = wrappers.wrapped(self.direct, around, form.looped) if around else None
        self.negate_first = case.producer == "neg"
        takes_gradient = enumerate(tensor.requires_grad for tensor in case.arguments.values())
        self.cloned = tuple(index for index, takes in takes_gradient if takes and case.producer == "clone")
        self.mode = case.backward.mode if case.backward else "plain"

    def __setattr__(self, name: str, value: Any) -> None:
        # A module's own is slow enough to show on small cases, and only submodules need it.
        (super() if isinstance(value, torch.nn.Module) else super(torch.nn.Module, self)).__setattr__(name, value)

    def forward(self, *tensors: torch.Tensor) -> Any:
        if self.transformed is not None:
            return self.transformed(*tensors)
        if self.mode in ("checkpoint", "reentrant"):
            # Stopping early raises through the subject, which a catch-all in it would swallow.
            return torch.utils.checkpoint.checkpoint(
                self.direct, *tensors, use_reentrant=self.mode == "reentrant", early_stop=False
            )
        return self.direct(*tensors)

    def direct(self, *tensors: torch.Tensor) -> Any:
        values = list(tensors)
        if self.negate_first:
            values[0] = values[0].neg()
        for index in self.cloned:
            values[index] = values[index].clone()
        args, kwargs = self.build(values)
        return self.function(*args, **kwargs)


def with_state(function: Function, case: Case, tensors: dict[str, torch.Tensor], names: Mapping[str, str]) -> Function:
    """A private copy of a module that runs on the case's state. `tensors` is updated with its parameters.

    `names` has the case's name for a tensor of the module, where that is another.
    """
    if case.construction is not None:
        return _constructed(function, case.construction, case.state, tensors)
    if module_of(function) is None:
        return function
    # Seeding the memo puts our tensors in place, keeps tied weights tied, and copies no weight.
    memo: dict[int, Any] = {}
    for name, original in state_of(function).items():
        if (tensor := tensors.get(key := f"self.{names.get(name, name)}")) is not None:
            if isinstance(original, torch.nn.Parameter):
                tensor = tensors[key] = torch.nn.Parameter(tensor, tensor.requires_grad)
            memo[id(original)] = tensor
    return copy_of(function, memo)


def _constructed(
    kind: Function, construction: Construction, state: Mapping[str, Tensor], tensors: dict[str, torch.Tensor]
) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        module = kind(*construction.args, **construction.kwargs).train(construction.training)
    own = state_of(module)
    # A parameter that the case cannot set would keep its random initial values.
    if extra := [name for name, _ in module.named_parameters() if name not in state]:
        raise Unsupported(f"the module has a parameter {extra[0]!r} that PyTorch's lacks")
    if lacking := [name for name, spec in state.items() if name not in own or own[name].shape != spec.shape]:
        raise Unsupported(f"the module has no {lacking[0]!r} of the shape that PyTorch's has")
    if len(own) > len(state) and tensors:
        module.to(next(iter(tensors.values())).device)
        own = state_of(module)
    for name in state:
        tensor = tensors[f"self.{name}"]
        if isinstance(own[name], torch.nn.Parameter):
            tensor = tensors[f"self.{name}"] = torch.nn.Parameter(tensor, tensor.requires_grad)
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, tensor)
    return module


def method_name(case: Case) -> str | None:
    """The tensor method that the case calls, if it calls one."""
    name = case.op.removeprefix("Tensor.")
    return {"method": name, "inplace": f"{name}_"}.get(case.form)


def step_function(name: str) -> Function:
    if name == "getitem":
        return operator.getitem
    entry = lookup.native().get(name)
    if entry and entry.defined_part:
        return _wrapped(entry.defined_part, entry.function)
    return _method(name.removeprefix("Tensor.")) if name.startswith("Tensor.") else lookup.function_named(name)


def _spelled(function: Function, case: Case, defined_part: Function | None) -> Function:
    own = _wrapped(defined_part, function) if defined_part else function
    if case.program is not None:
        steps = [_step(step, own if step.op == case.op else step_function(step.op)) for step in case.program.steps]
        return _program(steps, tuple(var.index for var in case.program.returns))
    name = method_name(case)
    return _method(name) if name else own


def _wrapped(defined_part: Function, function: Function) -> Function:
    return lambda *args, **kwargs: defined_part(function, *args, **kwargs)


def _method(name: str) -> Function:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _step(step: Step, function: Function) -> Builder:
    build = _builder((step.args, step.kwargs), iter(()), ())

    def run(values: Sequence[Any]) -> Any:
        args, kwargs = build(values)
        return function(*args, **kwargs)

    return run


def _program(steps: Sequence[Builder], returns: tuple[int, ...]) -> Function:
    def run(*args: Any) -> Any:
        values = list(args)
        for step in steps:
            values.append(step(values))
        return values[returns[0]] if len(returns) == 1 else tuple([values[index] for index in returns])

    return run


def _builder(value: Any, positions: Any, objects: Sequence[Any]) -> Builder:
    """A function from the flat tensors to the nested value."""
    if isinstance(value, Tensor | Var):
        index = value.index if isinstance(value, Var) else next(positions)
        return lambda values: values[index]
    if type(value) in (tuple, list):
        items = [_builder(item, positions, objects) for item in value]
        if type(value) is list:
            return lambda values: [item(values) for item in items]
        return lambda values: tuple([item(values) for item in items])
    if type(value) is dict:
        pairs = [(key, _builder(item, positions, objects)) for key, item in value.items()]
        return lambda values: {key: item(values) for key, item in pairs}
    if isinstance(value, Record):
        kind, fields = objects[value.kind.index], _builder(value.fields, positions, objects)
        if issubclass(kind, Mapping) and not dataclasses.is_dataclass(kind):
            return lambda values: kind(fields(values))
        return lambda values: kind(**fields(values))
    constant = _own_copy(objects[value.index]) if isinstance(value, Opaque) else value
    return lambda values: constant


def _own_copy(value: Any) -> Any:
    """So that a cache or a generator passed as an argument starts afresh in every run."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
