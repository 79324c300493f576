"""Declare inputs for a function or `torch.library` operator of your own, so that `check_op` can take it.

Each declaration takes these keywords:

- `reference`: what the function is judged against. By default, itself in eager.
- `name`: for the command line. By default, the function's own name.
- `dtypes`: the dtypes to try. By default, the four floating ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict, TypeVar, Unpack

import torch

from opparity._cases.case import ANY, Domain
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog import lookup
from opparity._catalog import op as _op
from opparity._catalog.families import binary as _binary
from opparity._catalog.families import reduction as _reduction
from opparity._catalog.families import unary as _unary
from opparity._catalog.keywords import Keywords as _Keywords
from opparity._core.errors import UsageError

__all__ = ["OMIT", "Domain", "Draw", "binary", "call", "declare", "like", "reduction", "unary"]

_Function = Callable[..., Any]
_Generate = TypeVar("_Generate", bound=Callable[[Draw], Arguments])


class _Details(TypedDict, total=False):
    reference: _Function
    name: str
    dtypes: Sequence[torch.dtype]


def unary(
    function: _Function, domain: Domain = ANY, keywords: _Keywords | None = None, **details: Unpack[_Details]
) -> None:
    """A pointwise function of one tensor. `keywords` lists the values of each optional argument."""
    _register(function, details, lambda name, **options: _unary.unary(name, domain, keywords, **options))


def binary(
    function: _Function,
    left: Domain = ANY,
    right: Domain = ANY,
    keywords: _Keywords | None = None,
    **details: Unpack[_Details],
) -> None:
    """A pointwise function of two tensors of one dtype that broadcast."""
    _register(
        function,
        details,
        lambda name, **options: _binary.binary(name, left, right, "neither", False, keywords, **options),
    )


def reduction(
    function: _Function, domain: Domain = ANY, keywords: _Keywords | None = None, **details: Unpack[_Details]
) -> None:
    """A function called as `f(x)` or `f(x, dim=..., keepdim=...)`."""
    _register(function, details, lambda name, **options: _reduction.reduction(name, domain, keywords, **options))


def like(function: _Function, op: str | _Function, **details: Unpack[_Details]) -> None:
    """A function that takes the same arguments as a catalog operator, and may compute something else."""
    _register(function, details, lambda name, **options: _op.declare(name, lookup.find(op).generate, **options))


def declare(function: _Function, **details: Unpack[_Details]) -> Callable[[_Generate], _Generate]:
    """Decorates a generator of your own, which takes a `Draw` and returns `call(...)`."""

    def register(generate: _Generate) -> _Generate:
        _register(function, details, lambda name, **options: _op.declare(name, generate, **options))
        return generate

    return register


def _register(function: _Function, details: _Details, declare_as: Callable[..., None]) -> None:
    if strangers := details.keys() - _Details.__annotations__.keys():
        raise TypeError(f"Unknown keyword {min(strangers)!r}. Choose from: {', '.join(_Details.__annotations__)}.")
    if not callable(function) or not callable(details.get("reference", function)):
        raise UsageError(f"Only functions can be declared, with a function for a reference. Got {function!r}.")
    name = _op.canonical_name(details.get("name") or _name_of(function))
    known = lookup.native()
    if name in known and known[name].family != _op.USER:
        raise UsageError(
            f"{name} is in the catalog already. Pass name= to declare yours, or use check_op({name!r}, impl)."
        )
    # Declaring again replaces the entry, as happens when a notebook cell is rerun.
    known.pop(name, None)
    reference = details.get("reference", function)
    declare_as([name], fn=reference, dtypes=tuple(details.get("dtypes", _op.FLOATS)), family=_op.USER)
    if reference is not function:
        known[name] = replace(known[name], impl=function)


def _name_of(function: _Function) -> str:
    if type(function).__module__.startswith("torch._ops"):
        return str(function)
    return getattr(function, "__name__", None) or getattr(function, "_name", None) or type(function).__name__
