"""The tensors that a function reaches without being given them, which must come back as they were."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from opparity._cases import tree
from opparity._cases.given import is_dense
from opparity._cases.observation import identical

_DEPTH, _MOST_VALUES = 12, 20_000
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "opparity"}


class Captured:
    def __init__(self, *functions: tuple[Any, Mapping[str, torch.Tensor]]) -> None:
        """Each function comes with its module's state, of which every run gets a copy. The subject is the first."""
        found: dict[int, torch.Tensor] = {}
        self.has_weights = False
        """Whether the subject reaches tensors that take a gradient."""
        for position, (function, state) in enumerate(functions):
            found |= {id(tensor): tensor for tensor in _reachable(function, state.values()) if is_dense(tensor)}
            self.has_weights |= position == 0 and any(tensor.requires_grad for tensor in found.values())
        buffers = (t for t in found.values() if not (t.requires_grad or t.is_meta or type(t) is torch.nn.Parameter))
        self._originals = [(tensor, tensor.clone()) for tensor in buffers]

    def __bool__(self) -> bool:
        return bool(self._originals)

    def holds(self, tensor: torch.Tensor) -> bool:
        return any(tensor.untyped_storage() is buffer.untyped_storage() for buffer, _ in self._originals)

    def restore(self) -> None:
        for tensor, original in self._originals:
            if tensor.requires_grad:
                # Writing a differentiable value tied it to that run's graph. Autograd cannot untie a view.
                with contextlib.suppress(RuntimeError):
                    tensor.detach_()
            if tensor.shape != original.shape:
                tensor.data = original.clone()
            elif not identical(tensor.detach(), original):
                tensor.detach().copy_(original)


def _reachable(function: Any, skipped: Iterable[Any]) -> Iterator[torch.Tensor]:
    seen = {id(value): value for value in skipped}
    queue = deque([(function, 0)])
    while queue and len(seen) < _MOST_VALUES:
        value, depth = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                yield value
            elif depth < _DEPTH:
                queue += ((item, depth + 1) for item in _referred_to(value))


def _referred_to(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if inspect.isfunction(value):
        return _variables(value) if _is_users(value.__globals__.get("__name__")) else vars(value).values()
    if isinstance(value, type):
        return (*vars(value).values(), *value.__bases__) if _is_users(value.__module__) else ()
    if isinstance(value, dict | list | tuple | deque):
        return () if len(value) > 1000 else value.values() if isinstance(value, dict) else value
    if _is_users(type(value).__module__) or isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return type(value), *tree.attributes(value).values()
    return ()


def _variables(function: types.FunctionType) -> Iterator[Any]:
    """Its defaults and cells, the globals that it names, and what it names in the user's modules among those."""
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = [name for code in codes for name in code.co_names]
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    yield from (*found, function.__defaults__, function.__kwdefaults__, vars(function))
    for module in filter(inspect.ismodule, found):
        if _is_users(module.__name__):
            yield from (vars(module)[name] for name in names if name in vars(module))


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES
