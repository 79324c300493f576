"""The user's own names for a case's arguments, and what tells one function from another of the same name."""

import contextlib
import functools
import inspect
import keyword
import re
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.case import Case, Record, Tensor, leaves
from opparity._checks.subject import Subject, signature_of
from opparity._repro.sources import is_installed
from opparity._torch_private import compilers

_GENERIC = re.compile(r"self|input|other|(input|tensor)?\d*|[a-z]\d?")
"""PyTorch's names that say no more than x and y do."""
_WORDS = re.compile(r"""(?<!\w)'(?:[^'\\\n]|\\.)*'|\["[^"\n]*"\]|(?<![\w.])(?:argument \d+|\w+)""")
"""A quoted text is one word, so that nothing inside it is renamed."""
_PLAIN = (type(None), int, float, complex, str, torch.dtype)
_DEEPEST = 4


def parameters_of(subject: Subject, case: Case) -> dict[int, str]:
    """By position, the name that the user's function gives an argument, or else the reference or the operator."""
    names: dict[int, str] = {}
    functions = [subject.function, subject.reference]
    if op := subject.op:
        functions += [op.function]
    for function in reversed(functions):
        own = op is None or function is not op.function
        found = _positional(function, constructed=case.construction is not None)
        names |= {n: name for n, name in enumerate(found) if own or not _GENERIC.fullmatch(name)}
    if op and op.defined_part and (first := _positional(op.defined_part)[1:]):
        # It may hand the operator other arguments than it is given.
        return {n: name for n, name in enumerate(first) if not _GENERIC.fullmatch(name)}
    return names


def _positional(function: Any, constructed: bool = False) -> list[str]:
    """PyTorch's builtins have no signatures, but it keeps a stand-in with one for each."""
    packet = None
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        if constructed:
            function = functools.partial(function.forward, None)
        elif inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
            packet = getattr(torch.ops.aten, function.__name__, None)
            function = torch.overrides.get_testing_overrides().get(function, function)
        names = [p.name for p in signature_of(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return list(_in_their_places(names, packet)) if packet else names
    return []


def _in_their_places(names: list[str], packet: Any) -> Iterator[str]:
    """Some stand-ins leave out a parameter. Their names are wrong from the first that every schema has further on."""
    schemas = [[each.name for each in private.parameters(getattr(packet, name))] for name in packet.overloads()]
    for position, name in enumerate(names):
        places = [schema.index(name) for schema in schemas if name in schema]
        if position and places and min(places) > position:
            return
        yield name


def names_for(case: Case, parameters: dict[int, str]) -> dict[str, str]:
    """What to show for each key of `case.arguments`, and for each `argument N` that has a name."""
    parameters = {} if case.program else parameters
    places = [*((parameters.get(n), value) for n, value in enumerate(case.args)), *case.kwargs.items()]
    wanted = [path if name else "" for name, value in places for path in _paths(value, name or "")]
    names: dict[str, str] = {}
    for key, name in zip(case.arguments, wanted, strict=True):
        usable = name.isidentifier() and not keyword.iskeyword(name)
        names[key] = unused(name if usable else unused(key, wanted), names.values())
    return names | {f"argument {position + 1}": name for position, name in parameters.items()}


def _paths(value: Any, name: str) -> Iterator[str]:
    """A name for each tensor in an argument: `batch["ids"]` is `batch_ids`."""
    value = value.fields if isinstance(value, Record) else value
    if isinstance(value, Tensor):
        yield name
    elif leaves(value, Tensor):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, f"{name}_{key}")


def unused(name: str, taken: Collection[str]) -> str:
    return unused(f"{name}_", taken) if name in taken else name


def renamed(text: str, names: dict[str, str]) -> str:
    """Our own words or source, with these names for the tensors."""
    return _WORDS.sub(lambda word: names.get(word[0], word[0]), text)


def fingerprint(value: Any, depth: int = _DEEPEST) -> str:
    """The same from run to run. What is defined at the top of a file is known by its name, the rest by its code."""
    if isinstance(value, _PLAIN) or not depth:
        return repr(value) if depth else ""
    inner = functools.partial(fingerprint, depth=depth - 1)
    if isinstance(value, tuple | frozenset):
        return repr(list(map(inner, value)) if isinstance(value, tuple) else sorted(map(inner, value)))
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, list(map(fingerprint, value.co_consts))))
    if isinstance(value, functools.partial):
        return repr([*map(inner, (value.func, *value.args)), {key: inner(v) for key, v in value.keywords.items()}])
    if compiled := compilers.compiled_parts(value):
        return inner(compiled[0])
    if inspect.ismethod(value):
        return f"{inner(value.__self__)}.{value.__name__}"
    if inspect.isfunction(value) and "<" in value.__code__.co_qualname:
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        with contextlib.suppress(ValueError):  # A cell is still empty.
            variables = inspect.getclosurevars(value)
            held += [item for _, item in sorted((dict(variables.globals) | dict(variables.nonlocals)).items())]
        return repr(list(map(inner, (value.__code__, *held))))
    named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    home = getattr(named, "__module__", None) or "__main__"
    if home == "__main__" or is_installed(home):
        return str(named.__name__)
    return f"{home.rpartition('.')[2]}.{named.__qualname__}"
