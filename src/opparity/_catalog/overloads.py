"""Entries for ATen overloads, such as `aten.add.Tensor`. Their calls are derived from those of other entries.

`overloads.txt` names, for each overload, an entry and the overload that this entry reaches, forward or backward. That
call is caught and fitted to the schema, which gives the in-place, `out=`, scalar and `_foreach` twins too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any, NamedTuple

import torch

from opparity import _torch_private as private
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Domain, Drawn, Tensor, leaves, substitute
from opparity._cases.draw import Arguments, Draw, call
from opparity._cases.given import is_dense
from opparity._cases.tree import tensors_in
from opparity._cases.values import with_values
from opparity._catalog.op import Op

FAMILY, OWN_CALL = "aten", "-"
_FIXED = Domain(structure="constant", grad=False, contiguous=True)
LIMITS = {"errors": "a raw kernel need not check its arguments"} | dict.fromkeys(
    ("jvp", "vmap", "autocast"), "transforms are defined on the public operators"
)
_MOST_ELEMENTS = 100_000
_ATTEMPTS = 20
"""Only some of an entry's calls may lead to the overload."""
_ENUMS = ("dtype", "layout", "memory_format")
"""A schema takes any integer for these, and most integers are none of theirs."""


class Recipe(NamedTuple):
    entry: str
    donor: str
    """The overload whose call is taken, or `OWN_CALL` for the entry's own."""
    swept: bool
    """Whether a sweep of the whole catalog includes it, since no other entry reaches it."""


@functools.cache
def recipes() -> dict[str, Recipe]:
    lines = resources.files(__package__).joinpath("overloads.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {f"aten.{name}": Recipe(entry, donor, bool(swept)) for name, entry, donor, *swept in rows}


def overload(name: str) -> Any:
    """None if this release of PyTorch lacks it."""
    _, packet, variant = name.split(".")
    return getattr(getattr(torch.ops.aten, packet, None), variant, None)


def entry(name: str, parent: Op, donor: str) -> Op:
    target = overload(name)

    def generate(d: Draw) -> Arguments:
        for _ in range(_ATTEMPTS):
            made = parent.generate(d)
            with contextlib.suppress(Exception):
                return _fitted(d, target, *_donated(parent, made, donor))
        # The reference rejects a call without arguments, which is how a draw is left out.
        return call()

    inherited = {check: reason for check, reason in parent.limits.items() if check == "finite_differences"}
    return Op(name, FAMILY, generate, target, parent.dtypes, limits=LIMITS | inherited, source="derived")


class Caught(private.DispatchMode):
    """Lists the calls of ATen overloads. Those of the `wanted` one have their operands as they were before the call."""

    def __init__(self, wanted: str = "") -> None:
        super().__init__()
        self._wanted, self.names = wanted, set[str]()
        self.calls: list[tuple[dict[str, Any], dict[str, Any], Any]] = []

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.names.add(name := str(op))
        if name != self._wanted:
            return op(*args, **kwargs)
        arguments = private.by_name(op, args, kwargs)
        before = substitute(arguments, torch.Tensor, torch.clone)
        self.calls.append((arguments, before, result := op(*args, **kwargs)))
        return result


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield


def run(function: Callable[..., Any], made: Arguments, mode: Caught, backward: bool) -> tuple[dict[int, Tensor], Any]:
    """Calls it on ordinary values. Returns the descriptions of its tensors by their ids, and its result."""
    seeds = iter(range(1000))
    case = Case("", made.args, made.kwargs)
    if case.elements > _MOST_ELEMENTS or made.program or made.construction:
        raise ValueError("not a small plain call")
    drawn = case.map(lambda _, t: replace(t, values=Drawn("normal", next(seeds))) if isinstance(t.values, Drawn) else t)
    tensors = InputBuffers.of(drawn).fresh().tensors
    taking = [t for name, t in tensors.items() if backward and t.is_floating_point() and case.tensors[name].domain.grad]
    given = iter(tensors.values())
    args, kwargs = substitute((case.args, case.kwargs), Tensor, lambda _: next(given))
    with _apart():
        for tensor in taking:
            tensor.requires_grad_()
        with mode:
            result = function(*args, **kwargs)
            if outputs := [output for output in tensors_in(result) if output.requires_grad]:
                torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
    return {id(tensor): case.tensors[name] for name, tensor in tensors.items()}, (tensors, result)


def _donated(parent: Op, made: Arguments, donor: str) -> tuple[dict[str, Any], Sequence[torch.Tensor]]:
    """The arguments of the donor's call, and its results."""
    if donor == OWN_CALL:
        positional = {str(position): value for position, value in enumerate(made.args)}
        return positional | made.kwargs, tensors_in(run(parent.function, made, Caught(), False)[1][1])
    mode = Caught(f"aten.{donor}")
    specs, alive = run(parent.function, made, mode, False)
    if not mode.calls:
        specs, alive = run(parent.function, made, mode, True)
    arguments, before, result = mode.calls[0]
    tensors = leaves(arguments, torch.Tensor)
    if not (alive and all(map(is_dense, tensors))):
        raise ValueError("not dense")
    if all(id(tensor) in specs for tensor in tensors):
        return substitute(arguments, torch.Tensor, lambda tensor: specs[id(tensor)]), tensors_in(result)
    # Saved results and indices must stay true to the inputs. Only an incoming gradient is free.
    fixed = substitute(
        before, torch.Tensor, lambda tensor: with_values(Tensor((), tensor.dtype, domain=_FIXED), tensor)
    )
    for name, spec in fixed.items():
        if name.startswith("grad") and isinstance(spec, Tensor):
            fixed[name] = Tensor(spec.shape, spec.dtype, domain=Domain(grad=False, mild=True))
    return fixed, tensors_in(result)


def _fitted(d: Draw, target: Any, given: dict[str, Any], results: Sequence[torch.Tensor]) -> Arguments:
    """Each parameter takes the argument of its name, or else that of its position, in the type that it has."""
    parameters, outs = private.parameters(target), iter(results)
    names = {parameter.name for parameter in parameters}
    length = d.pick(2, 1, 3) if "_foreach_" in str(target) else 0
    args, kwargs, gap = [], {}, False
    for position, (parameter, argument) in enumerate(zip(parameters, private.keyword_only(target), strict=True)):
        key = parameter.name if parameter.name in given else [*given, ""][min(position, len(given))]
        if parameter.is_out:
            value: Any = Tensor(tuple((like := next(outs)).shape), like.dtype, domain=Domain(grad=False))
        elif key and (key == parameter.name or not (key in names or argument or parameter.name in _ENUMS)):
            value = given[key]
        elif "number" in parameter.type and parameter.default is None and "Optional" not in parameter.type:
            value = d.scalar()
        elif parameter.name == "dtype" and "Optional" not in parameter.type:
            value = d.dtype
        else:
            gap = True
            continue
        value = _typed(d, value, parameter.type, length)
        if parameter.written and position == 0 and isinstance(value, Tensor) and _broadcast(value, results):
            raise ValueError("an in-place form cannot broadcast the tensor that it writes to")
        if parameter.written:
            value = substitute(value, Tensor, lambda t: replace(t, domain=replace(t.domain, written=True, grad=False)))
        if argument or gap:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return Arguments(tuple(args), kwargs)


def _broadcast(first: Tensor, results: Sequence[torch.Tensor]) -> bool:
    return len(results) == 1 and first.numel != results[0].numel()


def _typed(d: Draw, value: Any, kind: str, length: int) -> Any:
    if kind.startswith("List[") and length and not isinstance(value, list):
        return [_typed(d, value, kind[5:-1], 0) for _ in range(length)]
    if kind == "Tensor" and isinstance(value, int | float):
        return d.constant(value, d.dtype)
    if kind == "Tensor" and length:
        return replace(value, shape=()) if isinstance(value.values, Drawn) else value
    if kind in ("number", "float", "int") and isinstance(value, Tensor):
        return d.scalar()
    return replace(value, storage=None) if isinstance(value, Tensor) and length else value
