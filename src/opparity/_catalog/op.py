"""An operator's entry, and the registry that declarations fill."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import torch

from opparity._cases.case import Case, Form
from opparity._cases.draw import Arguments, Draw

Generate = Callable[[Draw], Arguments]
AnyGenerate = TypeVar("AnyGenerate", bound=Generate)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.uint8, torch.int8, torch.int16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
"""Tried only where an entry declares them or the user names them."""
COMPLEX = (torch.complex64, torch.complex128)
INEXACT = (*FLOATS, *COMPLEX)
REAL = (*FLOATS, *INTEGERS, torch.bool)
ALL = (*REAL, *COMPLEX)
USER = "user"
"""The family of what users declare."""


class Options(TypedDict, total=False):
    """The optional parts of a declaration. See `Op`."""

    fn: Callable[..., Any]
    dtypes: Sequence[torch.dtype]
    defined_part: Callable[..., Any]
    earlier: tuple[Callable[..., Any] | None, ...]
    numpy: Callable[..., Any]
    limits: Mapping[str, str]
    fatal: Callable[[Case], bool]
    family: str


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: str
    generate: Generate
    fn: Callable[..., Any] | None = None
    """What to call, when that is not `torch.<name>`."""
    dtypes: Sequence[torch.dtype] = ALL
    """The dtypes worth trying. Those that PyTorch does not implement are found by trial and left out."""
    defined_part: Callable[..., Any] | None = None
    """Called as `defined_part(op, *args, **kwargs)` instead of the operator, to return only what is well defined."""
    earlier: tuple[Callable[..., Any] | None, ...] = ()
    """`defined_part` in earlier releases, oldest first. Goldens hold what it returned, and name their revision."""
    numpy: Callable[..., Any] | None = None
    """An independent reference. It takes the same arguments, with arrays for tensors."""
    limits: Mapping[str, str] = field(default_factory=dict)
    """What does not apply, with the reason: a check, a form, `second`, `finite_differences` or `strided state`."""
    fatal: Callable[[Case], bool] | None = None
    """The calls on which eager crashes or misuses memory. They run only when it is the subject, in a worker."""
    impl: Callable[..., Any] | None = None
    """A user's function that was declared with a reference, which is then `fn`."""
    source: Literal["native", "opinfo", "derived", "written"] = "native"

    @property
    def function(self) -> Callable[..., Any]:
        return self.fn or resolve(self.name)

    @property
    def revision(self) -> int:
        return len(self.earlier)

    def at(self, revision: int | None) -> "Op":
        """The entry as it was. None is today's."""
        if revision is None or revision >= self.revision:
            return self
        return replace(self, defined_part=self.earlier[revision], earlier=self.earlier[:revision])

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        """The spellings that may exist. A case falls back to the function where the reference rejects its form."""
        short = self.name.removeprefix("Tensor.")
        is_function = self.fn is None and self.defined_part is None and not isinstance(self.function, type)
        exists: dict[Form, bool] = {
            "function": True,
            "method": is_function and short == self.name and callable(getattr(torch.Tensor, short, None)),
            "inplace": is_function and hasattr(torch.Tensor, f"{short}_"),
            "out": is_function and short == self.name and _may_take_out(self.function),
        }
        return tuple(form for form, found in exists.items() if found and form not in self.limits)


REGISTRY: dict[str, Op] = {}


def declare(names: str | Iterable[str], generate: Generate, **options: Unpack[Options]) -> None:
    """Register operators that share a generator. `names` may be separated by spaces."""
    details: dict[str, Any] = {"family": (generate.__module__ or "").rpartition(".")[2], **options}
    for name in names.split() if isinstance(names, str) else names:
        canonical = canonical_name(name)
        if canonical in REGISTRY:
            raise ValueError(f"The operator {canonical!r} is declared twice.")
        REGISTRY[canonical] = Op(canonical, generate=generate, **details)


def op(names: str, **options: Unpack[Options]) -> Callable[[AnyGenerate], AnyGenerate]:
    """`declare`, as a decorator on the generator."""

    def register(generate: AnyGenerate) -> AnyGenerate:
        declare(names, generate, **options)
        return generate

    return register


def canonical_name(name: str) -> str:
    name = name.strip().removeprefix("torch.")
    return f"nn.functional.{name[2:]}" if name.startswith("F.") else name


@functools.cache
def resolve(name: str) -> Any:
    """The object at a path below `torch`."""
    with warnings.catch_warnings(action="ignore"):
        return functools.reduce(getattr, name.split("."), torch)


def exists(name: str) -> bool:
    try:
        return callable(resolve(name))
    except AttributeError:
        return False


def _may_take_out(function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)
    return code is None or "out" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
