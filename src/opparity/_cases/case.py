"""A case: one call, as frozen data that workers, the shrinker and repros all share."""

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch

from opparity._cases import layouts

HUGE = 2**31
"""Tensors with more elements are generated only on request, and get a weaker judge."""
LARGE = 2**20
"""A call whose arguments have more elements is shrunk in size before anything else, and is run only a few times."""
COSTLY = 2**21
"""A user's call with more gets one variant of each kind, and few repetitions."""
_HEAVY = 2**23
_OF_SIGNATURE = ("signature", "digest", "dtype", "strided", "elements", "heavy", "huge")
"""The cached properties of a case that do not depend on its values."""

Form = Literal["function", "method", "inplace", "out"]
Producer = Literal["neg", "clone"]
Data = TypeVar("Data", "Case", "Tensor")
BackwardMode = Literal["plain", "twice", "second", "checkpoint", "reentrant"]
TransformKind = Literal["dual", "jvp", "jvp twice", "vmap", "autocast"]
Axes = tuple[tuple[str, int], ...]
"""Axes of a case's arguments that must have one length, each by its tensor's name."""


@dataclass(frozen=True)
class Domain:
    """What an operator asks of one tensor. Every axis that it leaves open is explored."""

    low: float = -math.inf
    high: float = math.inf
    strict: bool = False
    """Values outside the bounds make the call invalid. Otherwise the bounds only say where results are real."""
    finite: bool = False
    mild: bool = False
    """Only values of ordinary size."""
    nonzero: bool = False
    structure: str | None = None
    """A property of the whole tensor, by its name in `structures`."""
    also: tuple[float, ...] = ()
    """Values with a meaning of their own, such as an ignored label."""
    grad: bool = True
    written: bool = False
    """The operator writes to it, so its elements must not overlap."""
    contiguous: bool = False


ANY = Domain()


@dataclass(frozen=True)
class Drawn:
    recipe: str = "normal"
    seed: int = 0


@dataclass(frozen=True)
class Tensor:
    """One tensor argument. `values` is a recipe, or the exact bytes of the elements in row-major order."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Drawn | bytes = field(default=Drawn(), repr=False)
    domain: Domain = field(default=Domain(), repr=False)
    layout: str = "contiguous"
    given: layouts.Geometry | None = None
    """The strides and offset of a user's tensor. A named layout derives them from the shape."""
    requires_grad: bool = False
    storage: int | None = None
    """Tensors with the same number share memory."""
    on_host: bool = False
    """Stays on the CPU when the others go to the device, which makes the call invalid."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @cached_property
    def geometry(self) -> layouts.Geometry:
        return self.given or layouts.geometry(self.layout, self.shape)

    def drawn(self, values: Drawn) -> "Tensor":
        """With another recipe. What has been worked out from its shape is kept."""
        copy = object.__new__(Tensor)
        vars(copy).update(vars(self), values=values, numel=self.numel, geometry=self.geometry)
        return copy

    def laid_out(self, layout: str) -> "Tensor":
        """In the named layout, or contiguous where that layout does not apply."""
        return replace(self, layout=layout if layouts.applies(layout, self.shape) else "contiguous", given=None)


@dataclass(frozen=True)
class Opaque:
    """An argument that is not data, by its index in the subject's objects."""

    index: int


@dataclass(frozen=True)
class Record:
    """A named tuple, dataclass or custom mapping. `kind` is its class."""

    kind: Opaque
    fields: dict[Any, Any]


@dataclass(frozen=True)
class Var:
    """In a program, the n-th value: first the case's arguments, then the result of each step."""

    index: int


@dataclass(frozen=True)
class Step:
    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    returns: tuple[Var, ...]


@dataclass(frozen=True)
class Construction:
    """How a catalog module is made."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    training: bool = True


@dataclass(frozen=True)
class Backward:
    cotangent: str = "contiguous"
    """The layout of the incoming gradient."""
    mode: BackwardMode = "plain"


@dataclass(frozen=True)
class Transform:
    kind: TransformKind
    """`dual` is forward mode with dual tensors, and `jvp` is the same through `torch.func`."""
    axes: tuple[int | None, ...] = ()
    """For each argument, where `vmap` puts its batch axis. None if it is not batched, or has no tangent."""
    scaled: tuple[bool, ...] = ()
    """For each argument, whether the samples of its batch differ."""
    dtype: torch.dtype | None = None

    @property
    def has_tangents(self) -> bool:
        return self.kind not in ("vmap", "autocast")

    @property
    def outside(self) -> bool:
        """Whether it stands around a compiled function, as its callers write it, and is not compiled with it."""
        return self.kind in ("dual", "autocast")


@dataclass(frozen=True)
class Case:
    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    """A module's parameters and buffers."""
    construction: Construction | None = None
    program: Program | None = None
    form: Form = "function"
    out_layout: str = "contiguous"
    producer: Producer | None = None
    """`neg` computes the first tensor inside the graph; `clone` copies those that need a gradient."""
    backward: Backward | None = None
    invalid: str | None = None
    """How the call was made invalid, if it was."""
    placement: dict[str, str] = field(default_factory=dict)
    """How a sharded target spreads each tensor, in the target's own words. One that is not named is replicated."""
    seed: int = 0
    """Seeds the cotangents, the judge's jitter and the subject's own random numbers."""
    measure: bool = field(default=False, compare=False, repr=False)
    """Work out the envelope even if the case passes without it, to say what a pass is worth."""
    choices: tuple[tuple[str, int], ...] = field(default=(), compare=False, repr=False)
    """The generator's decisions. Replaying smaller ones gives a simpler call that is still valid."""
    given: bool = field(default=False, compare=False, repr=False)
    """This is the very call that the user gave, which must be judged for the run to pass."""
    untied: bool = field(default=False, compare=False, repr=False)
    """Triage has resized one axis apart from others of its length, so the shapes may no longer fit together."""
    transform: Transform | None = field(default=None, repr=False)
    history: tuple["Case", ...] = field(default=(), repr=False)
    """The calls that the same artefact has had before, none of which has a history. It was built for the first."""
    after_a_write: bool = field(default=False, repr=False)
    """The caller has written to the results of the previous call."""
    example: "Case | None" = field(default=None, compare=False, repr=False)
    """The user's call from which it was varied."""
    ties: tuple[Axes, ...] = field(default=(), compare=False, repr=False)
    """The groups of axes that the reference lets change."""
    guarded: bool = field(default=False, compare=False, repr=False)
    """Every tensor that the subject gets or allocates lies between guard zones."""

    @cached_property
    def arguments(self) -> dict[str, Tensor]:
        """The tensors that are passed in, by a name that is a Python identifier."""
        letters = itertools.filterfalse(self.kwargs.__contains__, _letters())
        tensors = {next(letters): tensor for tensor in leaves(self.args, Tensor)}
        for key, value in self.kwargs.items():
            if found := leaves(value, Tensor):
                usable = len(found) == 1 and key.isidentifier() and key not in _RESERVED
                tensors |= {key if usable else next(letters): tensor for tensor in found}
        return tensors

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The arguments, then the state."""
        return self.arguments | {f"self.{name}": tensor for name, tensor in self.state.items()}

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype that the case is filed under: the first floating one, else the first."""
        tensors = sorted(self.tensors.values(), key=lambda tensor: not tensor.inexact)
        return tensors[0].dtype if tensors else self.kwargs.get("dtype")

    @cached_property
    def strided(self) -> bool:
        """Whether opparity chose a layout other than contiguous."""
        chosen = (tensor.layout for tensor in self.tensors.values() if tensor.given is None)
        return any(layout != "contiguous" for layout in (*chosen, self.out_layout))

    @cached_property
    def elements(self) -> int:
        return sum(tensor.numel for tensor in self.arguments.values())

    @property
    def large(self) -> bool:
        return self.elements > LARGE

    @cached_property
    def heavy(self) -> bool:
        """Whether a module's state is so large that copies of it, and reruns in float64, are kept few."""
        return sum(tensor.numel for tensor in self.state.values()) > _HEAVY

    @cached_property
    def huge(self) -> bool:
        return any(tensor.numel > HUGE for tensor in self.tensors.values())

    @cached_property
    def signature(self) -> str:
        """Everything but the values. Cases with one signature can share a compiled graph."""
        own = repr(changed(self, seed=0, backward=self.backward and Backward(mode=self.backward.mode)))
        if self.transform or self.history:
            return f"{own} {self.transform} {[earlier.signature for earlier in self.history]} {self.after_a_write}"
        return own

    @cached_property
    def digest(self) -> int:
        """The signature as a number."""
        return int.from_bytes(hashlib.blake2b(self.signature.encode(), digest_size=8).digest())

    @property
    def scalars(self) -> list[float]:
        """The Python numbers and flags among the arguments."""
        return leaves((self.args, self.kwargs), (int, float))

    @property
    def varied(self) -> bool:
        return self.example is not None

    @property
    def origin(self) -> "Case":
        """The call for which the artefact is built."""
        return self.history[0] if self.history else self

    def alone(self) -> "Case":
        return changed(self, history=(), after_a_write=False) if self.history else self

    def map(self, change: Callable[[str, Tensor], Tensor], **others: Any) -> "Case":
        """The case with `change(name, tensor)` in place of each tensor, and perhaps with other fields."""
        tensors = {name: change(name, tensor) for name, tensor in self.tensors.items()}
        following = iter(tensors.values())
        args, kwargs, state = substitute((self.args, self.kwargs, self.state), Tensor, lambda _: next(following))
        arguments = {name: tensors[name] for name in self.arguments} if state else tensors
        return changed(self, args=args, kwargs=kwargs, state=state, tensors=tensors, arguments=arguments, **others)

    def as_draw_of(self, structure: "Case") -> "Case":
        """Itself, given that it differs from `structure` only in its values. That is worked out once for all draws."""
        vars(self).update(zip(_OF_SIGNATURE, _read_of_signature(structure), strict=True))
        return self

    def with_tensor(self, name: str, tensor: Tensor) -> "Case":
        """The case with one tensor changed, along with its twins when it is passed more than once."""
        old = self.tensors[name]
        return self.map(lambda key, t: tensor if key == name or (t.storage is not None and t == old) else t)


_FIELDS = {kind: [each.name for each in fields(kind)] for kind in (Case, Tensor)}
_READERS = {kind: operator.attrgetter(*names) for kind, names in _FIELDS.items()}
_read_of_signature = operator.attrgetter(*_OF_SIGNATURE)


def changed(original: Data, **changes: Any) -> Data:
    """`dataclasses.replace` without its checks, which take a tenth of the time of a small case.

    Cached properties are dropped, unless they are among the changes.
    """
    copy = object.__new__(kind := type(original))
    vars(copy).update(zip(_FIELDS[kind], _READERS[kind](original), strict=True), **changes)
    return copy


def with_scalars(case: Case, values: Mapping[int, float]) -> Case:
    """The case with other Python numbers, each by its position in `scalars`."""
    positions = itertools.count()
    args, kwargs = substitute((case.args, case.kwargs), (int, float), lambda own: values.get(next(positions), own))
    return changed(case, args=args, kwargs=kwargs)


def outline(case: Case, with_numbers: bool) -> str:
    """What all the calls of one artefact have in common."""
    call = substitute((case.args, case.kwargs), Tensor, lambda tensor: f"{tensor.dtype} {tensor.ndim}")
    call = call if with_numbers else substitute(call, (int, float), type)
    state = {name: tensor.shape for name, tensor in case.state.items()}
    return repr((case.op, call, state, case.construction, case.program, case.form, case.producer, case.transform))


def substitute(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments with `change(leaf)` for every leaf of `kind`."""
    if isinstance(value, kind):
        return change(value)
    container = type(value)
    if container is tuple or container is list:
        return container([substitute(item, kind, change) for item in value])
    if container is dict:
        return {key: substitute(item, kind, change) for key, item in value.items()}
    if container is Record:
        return Record(value.kind, substitute(value.fields, kind, change))
    return value


def leaves(value: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Those that `substitute` would change, in its order."""
    if isinstance(value, kind):
        return [value]
    container = type(value)
    if container is Record:
        return leaves(value.fields, kind)
    if container not in (tuple, list, dict):
        return []
    found = []
    for item in value.values() if container is dict else value:
        found += leaves(item, kind)
    return found


def dtype_name(dtype: torch.dtype | None) -> str:
    return "" if dtype is None else str(dtype).removeprefix("torch.")


_RESERVED = {"fn", "run", "result", "got", "expected", "allowed", "subject", "torch", "module", "load", "lambda"}


def _letters() -> Iterator[str]:
    yield from "xyz"
    number = 4
    while True:
        yield f"x{number}"
        number += 1
