"""Walks the user's nested values: containers, records and objects of any class."""

import ast
import contextlib
import dataclasses
import enum
import inspect
import re
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Children = list[tuple[str, Any]]
"""Values with the source text that leads to each, such as `[0]` or `.loc`."""

NUMBERS = (torch.Tensor, np.ndarray, np.generic, int, float, complex)
_CONSTANTS = (type(None), str, bytes, type, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
_FAMILIES = (torch.distributions.Distribution, torch.distributions.Transform)
_MOST_VALUES = 10_000
"""How many values inside objects are looked at, the shallowest first."""
_STEP = re.compile(r"\.(\w+)|\[(.+?)\](?=[.\[]|$)")


def record_fields(value: Any) -> dict[Any, Any] | None:
    """What the constructor of a mapping, named tuple or dataclass takes."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return None


def items(value: Any) -> Children | None:
    """What a container or a dataclass holds. None for anything else, and for a set whose items have no order."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple | list | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, set | frozenset) and len(value) == 1 and isinstance(only := next(iter(value)), torch.Tensor):
        return [(".__iter__().__next__()", only)]
    return None


def attributes(value: Any) -> dict[str, Any]:
    """What an instance holds in its `__dict__` and its slots."""
    if isinstance(value, (*NUMBERS, *_CONSTANTS, types.ModuleType)) or inspect.isroutine(value):
        return {}
    found = dict(getattr(value, "__dict__", ()))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def flatten(result: Any) -> Children:
    """Every leaf by its path. An object is a leaf too, and is followed by the numbers and objects in it."""
    if isinstance(result, torch.Tensor):
        return [("", result)]
    found = list(_leaves(result, "", ()))
    queue = deque((path, value, frozenset[int]()) for path, value in found if not isinstance(value, NUMBERS))
    room = _MOST_VALUES
    while queue:
        path, value, parents = queue.popleft()
        contents = items(value)
        children = _members(value) if contents is None else contents
        fits = len(children) <= room
        if parents and (not fits or (contents is None and not is_private(path))):
            found.append((path, value))
        room -= len(children) if fits else 0
        inside = parents | {id(value)}
        for step, child in children if fits else ():
            if isinstance(child, NUMBERS) or step == ".__class__.__name__":
                if not isinstance(child, int | float | complex) or not is_private(path + step):
                    found.append((path + step, child))
            elif not isinstance(child, _CONSTANTS) and id(child) not in inside:
                queue.append((path + step, child, inside))
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in flatten(value) if isinstance(leaf, torch.Tensor)]


def is_private(path: str) -> bool:
    """Whether the path leads through an attribute that another implementation need not have."""
    return "._" in path and any(re.match(r"_(?!_\w+__$)|__dict__", name) for name, _ in _STEP.findall(path))


def prefixes(path: str) -> list[str]:
    """The paths of what holds a value, from the outermost, and then its own."""
    return [*(path[: step.start()] for step in _STEP.finditer(path)), path]


def follow(value: Any, path: str) -> Any:
    """What lies at the path, which may be a property or be computed on first use. Raises if nothing does."""
    for name, key in _STEP.findall(path):
        value = getattr(value, name) if name else value[ast.literal_eval(key)]
    return value


def _leaves(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    children = None if isinstance(value, torch.Tensor) else items(value)
    if children is None:
        yield path, value
        return
    if type(value) not in (tuple, list, dict):
        held = {id(child) for _, child in children}
        extras = ((name, extra) for name, extra in attributes(value).items() if id(extra) not in held)
        children += [(f".__dict__[{name!r}]", extra) for name, extra in extras if isinstance(extra, torch.Tensor)]
    parents = (*parents, id(value))
    for step, child in children:
        if id(child) not in parents:
            yield from _leaves(child, path + step, parents)


def _members(value: Any) -> Children:
    """An object's attributes, each under its public name where it has one."""
    found = attributes(value)
    if isinstance(value, torch.nn.Module):
        found = {name: item for name, item in found.items() if name in ("_parameters", "_buffers", "_modules")}
    children: Children = []
    if isinstance(value, _FAMILIES):
        # Equal parameters do not make a Laplace distribution a normal one. A subclass stands for its base.
        family = next(kind for kind in type(value).__mro__ if kind.__module__.startswith("torch.distributions"))
        children.append((".__class__.__name__", family.__name__))
        # One is either of `probs` and `logits`, and the other is whatever was transformed last.
        found = {name: item for name, item in found.items() if name not in ("_param", "_cached_x_y", "_inv")}
        found |= {"inv": value.inv} if family.__name__ == "_InverseTransform" else {}  # type: ignore[union-attr]
    for name, item in found.items():
        public = name.lstrip("_")
        with contextlib.suppress(Exception):
            if isinstance(getattr(type(value), public, None), property) and getattr(value, public) is item:
                name = public
        children.append((f".{name}" if name.isidentifier() else f".__dict__[{name!r}]", item))
    return children
