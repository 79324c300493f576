"""OpInfo's samples as case data, with what can be learnt about the values that each tensor may hold."""

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opparity._cases.case import Domain, Tensor, leaves, substitute
from opparity._cases.draw import Arguments
from opparity._cases.generate import MOST_ELEMENTS
from opparity._cases.given import is_dense
from opparity._cases.values import values_of, with_values

Function = Callable[..., Any]
Bounds = tuple[float, float]

_PLAIN = (type(None), bool, int, float, complex, str, slice, type(...), torch.dtype, torch.memory_format, torch.layout)
_OUR_AXES = ("device", "requires_grad")
_UNASKED = 9
"""`torch.testing.make_tensor` stays within this distance of zero where its caller gives no bound."""


class Sample(NamedTuple):
    exact: Arguments
    varied: Arguments
    """The same call, with our recipes in each tensor that has no structure."""


@dataclass(frozen=True)
class Freedom:
    """How far the cases of one operator may stray from its samples."""

    values: bool
    extremes: bool
    layouts: bool
    writes: bool
    """Whether the first tensor is written to."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The same random numbers every time, from all three generators, which are put back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def originals(info: Any, dtype: torch.dtype) -> Iterator[Any]:
    """OpInfo's samples for the CPU, as far as it can make them. The tensors that have a gradient ask for it."""
    if dtype in info.supported_dtypes("cpu"):
        with contextlib.suppress(Exception):
            for sample in info.sample_inputs_func(info, "cpu", dtype, _differentiable(info, dtype)):
                yield sample
                # So that a sample's values do not depend on which samples came before it.
                torch.default_generator.manual_seed(0)


def samples(infos: Sequence[Any], function: Function, dtype: torch.dtype, freedom: Freedom) -> list[Sample]:
    """Those that are calls of `function`, are plain data and run. The smallest come first, for the shrinker."""
    found = []
    for info in infos:
        with isolated(), torch.device("cpu"):
            with _Noise() as noise:
                made = list(originals(info, dtype))
            for original in made:
                with contextlib.suppress(Exception):
                    found.append(_sample(info, function, original, noise, freedom))
    # Some of OpInfo's generators walk a set, whose order differs between processes.
    return sorted(found, key=lambda sample: (_elements(sample.exact), repr(sample.exact)))


def _sample(info: Any, function: Function, original: Any, noise: "_Noise", freedom: Freedom) -> Sample:
    """Raises if the sample is of no use."""
    args, kwargs = _call_of(function, info.op, (original.input, *original.args), original.kwargs)
    data = _data((args, {name: value for name, value in kwargs.items() if name not in _OUR_AXES}))
    tensors = leaves(data, torch.Tensor)
    if sum(tensor.numel() for tensor in tensors) > MOST_ELEMENTS:
        raise ValueError("The sample is too large.")
    any_gradient = any(tensor.requires_grad for tensor in tensors)

    def exact(tensor: torch.Tensor) -> Tensor:
        written = freedom.writes and tensor is tensors[0]
        domain = Domain(
            structure="constant", grad=tensor.requires_grad, written=written, contiguous=not freedom.layouts
        )
        return with_values(Tensor((), tensor.dtype, domain=domain), tensor)

    def varied(tensor: torch.Tensor) -> Tensor:
        spec, bounds = exact(tensor), noise.bounds(tensor)
        # Beside tensors with a gradient, one without is a setting or a running statistic.
        if bounds is None or not freedom.values or (any_gradient and not tensor.requires_grad):
            return spec
        return Tensor(spec.shape, spec.dtype, domain=_domain(info, spec.domain, bounds, freedom))

    sample = Sample(*(Arguments(*substitute(data, torch.Tensor, describe)) for describe in (exact, varied)))
    args, kwargs = substitute((sample.exact.args, sample.exact.kwargs), Tensor, values_of)
    function(*args, **kwargs)
    return sample


def _domain(info: Any, exact: Domain, bounds: Bounds, freedom: Freedom) -> Domain:
    free = replace(exact, structure=None, mild=not freedom.extremes)
    if hasattr(info, "domain"):
        low, high = info.domain
        return replace(free, low=-math.inf if low is None else low, high=math.inf if high is None else high)
    low, high = (math.copysign(math.inf, bound) if abs(bound) == _UNASKED else bound for bound in bounds)
    return replace(free, low=low, high=high, strict=math.isfinite(low) or math.isfinite(high))


def _differentiable(info: Any, dtype: torch.dtype) -> bool:
    return info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)


def _elements(arguments: Arguments) -> int:
    return sum(tensor.numel for tensor in leaves((arguments.args, arguments.kwargs), Tensor))


def _data(value: Any) -> Any:
    """In plain containers. Sparse tensors and other objects cannot be part of a case."""
    if type(value) in _PLAIN or is_dense(value):
        return value
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_data(item) for item in value)
    if isinstance(value, dict):
        return {key: _data(item) for key, item in value.items()}
    raise TypeError(f"A case cannot hold a {type(value).__name__}.")


class _Noise(TorchFunctionMode):
    """Remembers every uniform draw. A tensor that still holds one was given no structure, only bounds."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: dict[bytes, Bounds] = {}

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.uniform_ and len(args) == 3:
            self._drawn[_bits(result)] = args[1:]
        return result

    def bounds(self, tensor: torch.Tensor) -> Bounds | None:
        inexact = tensor.is_floating_point() or tensor.is_complex()
        return self._drawn.get(_bits(tensor)) if inexact and tensor.numel() else None


def _bits(tensor: torch.Tensor) -> bytes:
    values = with_values(Tensor((), tensor.dtype), tensor).values
    assert isinstance(values, bytes)
    return values


class _Reached(Exception):
    """Holds the arguments of the call that was waited for."""


class _Watched(torch.Tensor):
    """Some Python functions report to a mode only when they are given a subclass."""


class _StopAt(TorchFunctionMode):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._function:
            raise _Reached(args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _call_of(function: Function, wrapper: Function, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments that reach `function`. OpInfo's wrappers reorder them, prepare them or fix the seed."""
    if not isinstance(wrapper, FunctionType) or wrapper.__code__ is getattr(function, "__code__", None):
        return args, kwargs
    args, kwargs = substitute((args, kwargs), torch.Tensor, lambda tensor: tensor.as_subclass(_Watched))
    try:
        with _StopAt(function):
            wrapper(*args, **kwargs)
    except _Reached as reached:
        return substitute(reached.args, torch.Tensor, lambda tensor: tensor.as_subclass(torch.Tensor))
    raise LookupError("This variant calls another function.")
