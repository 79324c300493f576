"""Records PyTorch-like code as a program: `T.relu(x.clamp(0, 1)) + y` becomes three steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity._cases.case import ANY, Construction, Domain, Form, Program, Step, Tensor, Var, leaves, substitute
from opparity._cases.draw import OMIT, Arguments, Draw
from opparity._catalog.op import REGISTRY, Generate, Op


class Parameters(torch.nn.Module):
    """Hands out weights by name. Runtimes fold constants only, so a rewrite never sees a weight that is an input."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.table = torch.nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})

    def forward(self, name: str) -> torch.Tensor:
        return self.table[name]


def held(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], Construction]:
    """The state and the construction of a `Parameters`."""
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    return {f"table.{name}": tensor for name, tensor in weights.items()}, Construction((shapes,))


@dataclass(frozen=True, eq=False)
class Composite(Op):
    """An entry whose cases are programs. A step that bears the entry's own name fetches a weight from `fn`."""

    @property
    def function(self) -> Callable[..., Any]:
        return self.fn or Parameters

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        return ("function",)


def declare_composite(name: str, generate: Generate, dtypes: Sequence[torch.dtype], weights: bool = False) -> None:
    """`name` starts with the family."""
    if name in REGISTRY:
        raise ValueError(f"The operator {name!r} is declared twice.")
    limits = {"errors": "an invalid call is a matter for the one operator that gets it"}
    family = name.partition(".")[0]
    REGISTRY[name] = Composite(name, family, generate, Parameters if weights else None, dtypes, limits=limits)


def _operator(name: str) -> Callable[..., "Value"]:
    return lambda self, *others: self.trace.step(name, self, *others)


class Value:
    """Stands for an input or for the result of a step. Any method of a tensor can be called on it."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        return functools.partial(self.trace.step, f"Tensor.{name}", self)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __neg__, __matmul__, __lt__, __rsub__ = map(_operator, ("neg", "matmul", "lt", "rsub"))
    __getitem__, __setitem__ = map(_operator, ("getitem", "Tensor.__setitem__"))
    # Without this, Python would unpack a value by indexing it for ever.
    __iter__ = None


class _Namespace:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return lambda *args, **kwargs: leaves(args, Value)[0].trace.step(self._prefix + name, *args, **kwargs)


T = _Namespace("")
F = _Namespace("nn.functional.")


class Trace:
    def __init__(self, d: Draw, entry: str) -> None:
        self.d, self._entry = d, entry
        self.inputs: dict[Value, Tensor] = {}
        self.steps: dict[Value, Step] = {}
        self._weights: dict[str, Tensor] = {}

    def input(self, shape: Sequence[int], domain: Domain = ANY, dtype: torch.dtype | None = None) -> Value:
        return self.given(self.d.tensor(shape, domain, dtype))

    def given(self, tensor: Tensor) -> Value:
        value = Value(self)
        self.inputs[value] = tensor
        return value

    def weight(self, name: str, shape: Sequence[int], domain: Domain = ANY) -> Value:
        self._weights[name] = self.d.tensor(shape, domain)
        return self.step(self._entry, name)

    def step(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        value = Value(self)
        self.steps[value] = Step(op, args, {name: given for name, given in kwargs.items() if given is not OMIT})
        return value

    def returning(self, *results: Value) -> Arguments:
        variables = {value: Var(index) for index, value in enumerate((*self.inputs, *self.steps))}

        def numbered(step: Step) -> Step:
            args, kwargs = substitute((step.args, step.kwargs), Value, variables.__getitem__)
            return replace(step, args=args, kwargs=kwargs)

        program = Program(tuple(map(numbered, self.steps.values())), tuple(variables[value] for value in results))
        state, construction = held(self._weights) if self._weights else ({}, None)
        return Arguments(tuple(self.inputs.values()), {}, state, construction, program)
