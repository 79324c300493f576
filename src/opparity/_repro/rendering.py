"""A case's tensors and its call, as source."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers, poisoned
from opparity._cases.case import HUGE, Case, Drawn, Opaque, Record, Tensor, Var, dtype_name, leaves
from opparity._cases.layouts import overlaps
from opparity._cases.values import period_of
from opparity._checks.calls import method_name
from opparity._repro.literals import Sidecar, display, literal, tensor_literal

Leaf = Callable[[Any], str]


class Name(str):
    """An argument that the script holds in a variable."""


def argument(value: Any, leaf: Leaf) -> str:
    """`leaf` writes tensors, variables and opaque objects."""
    if isinstance(value, Name):
        return value
    if isinstance(value, Tensor | Var | Opaque):
        return leaf(value)
    if isinstance(value, Record):
        return f"{leaf(value.kind)}(**{argument(value.fields, leaf)})"
    if type(value) in (tuple, list):
        return display(type(value), [argument(item, leaf) for item in value])
    if type(value) is dict:
        return display(dict, [f"{literal(key)}: {argument(item, leaf)}" for key, item in value.items()])
    try:
        return literal(value)
    except TypeError:
        return leaf(value)


def call(function: str, args: tuple[Any, ...], kwargs: dict[str, Any], leaf: Leaf) -> str:
    """`function` may be `.name` for a method of the first argument, or `[]` for indexing it."""
    parts = [argument(value, leaf) for value in args]
    for key, value in kwargs.items():
        text = argument(value, leaf)
        parts.append(f"{key}={text}" if key.isidentifier() else f"**{{{key!r}: {text}}}")
    if function in ("[]", ".__getitem__"):
        return f"{parts[0]}[{_index(args[1], parts[1])}]"
    receiver = parts.pop(0) if function.startswith(".") else ""
    return f"{receiver}{function}({', '.join(parts)})"


def _index(index: Any, written: str) -> str:
    """With slices as people write them. `written` is the index as an ordinary argument."""
    for piece in leaves(index, slice):
        bounds = ["" if bound is None else str(bound) for bound in (piece.start, piece.stop, piece.step)]
        written = written.replace(literal(piece), ":".join(bounds if bounds[2] else bounds[:2]))
    return written[1:-1] if type(index) is tuple and index else written


def statements(case: Case, own: Callable[..., str], other: Callable[..., str], leaf: Leaf) -> Iterator[str]:
    """The body of the function under test. `own(args, kwargs, leaf)` writes a call of the subject."""
    if case.program is None:
        method = method_name(case)
        written = call(f".{method}", case.args, case.kwargs, leaf) if method else own(case.args, case.kwargs, leaf)
        yield f"return {written}"
        return
    values = [argument(value, leaf) for value in case.args]

    def variable(value: Any) -> str:
        return values[value.index] if isinstance(value, Var) else leaf(value)

    for number, step in enumerate(case.program.steps, 1):
        write = own if step.op == case.op else functools.partial(other, step.op)
        written = write(step.args, step.kwargs, variable)
        values.append(f"t{number}")
        if step.op == "Tensor.__setitem__" and not _is_read(case, len(values) - 1):
            target, value = call("[]", step.args[:2], {}, variable), argument(step.args[2], variable)
            yield f"{target} = {value}"
            continue
        yield f"t{number} = {written}" if _is_read(case, len(values) - 1) else written
    yield f"return {', '.join(values[var.index] for var in case.program.returns) or '()'}"


def _is_read(case: Case, index: int) -> bool:
    assert case.program is not None
    return Var(index) in leaves([case.program.returns, [(s.args, s.kwargs) for s in case.program.steps]], Var)


def summary(case: Case, names: dict[str, str] | None = None) -> str:
    """The call on one line, with each tensor's dtype and shape."""
    shown = {(names or {}).get(key, key): tensor for key, tensor in case.arguments.items()}
    in_order = iter(shown)

    def leaf(value: Any) -> str:
        return next(in_order) if isinstance(value, Tensor) else "..."

    def named(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], leaf: Leaf) -> str:
        return call(spelling(name).removeprefix("torch."), args, kwargs, leaf)

    made = case.construction
    head = call(case.op, made.args, made.kwargs, leaf) + ("" if made.training else ".eval()") if made else case.op
    head = "weights" if made and case.program else head
    lines = statements(case, lambda *rest: named(head, *rest), named, leaf)
    text = "; ".join(lines).removeprefix("return ")
    tensors = ", ".join(f"{name}: {dtype_name(t.dtype)}{list(t.shape)}" for name, t in shown.items())
    return f"{text} with {tensors}" if tensors else text


def spelling(name: str) -> str:
    return "[]" if name == "getitem" else name.removeprefix("Tensor") if name.startswith("Tensor.") else f"torch.{name}"


def tensor_lines(material: InputBuffers, targets: dict[str, str], sidecar: Sidecar, device: str) -> Iterator[str]:
    """Statements that build each tensor under its name in `targets`, with its strides and its aliasing."""
    built: dict[Any, str] = {}
    for name, target in targets.items():
        spec, key = material.specs[name], material.key(name)
        on_device = "" if device == "cpu" or spec.on_host else f".to({device!r})"
        grad = ".requires_grad_()" if spec.requires_grad else ""
        identity = (key, spec.shape, spec.geometry, spec.requires_grad)
        twins = [other for other in material.specs if material.key(other) == key and material.specs[other] != spec]
        strides, offset, extent = spec.geometry
        window = f".as_strided({spec.shape}, {strides}{f', {offset}' if offset else ''})"
        if identity in built:
            yield f"{target} = {built[identity]}"
        elif twins:
            if key not in built:
                built[key] = f"storage{key}"
                yield f"storage{key} = {tensor_literal(material.buffers[key], sidecar)}{on_device}"
            yield f"{target} = storage{key}{window}.detach(){grad}"
        elif spec.layout == "contiguous":
            yield f"{target} = {_values(material, name, sidecar)}{on_device}{grad}"
        elif overlaps(spec.shape, strides):
            yield f"{target} = {tensor_literal(material.buffers[key], sidecar)}{on_device}{window}.detach(){grad}"
        else:
            yield f"{target} = {_filled(extent, spec)}{on_device}{window}.detach()"
            yield f"{target}.copy_({_values(material, name, sidecar)}){grad}"
        built[identity] = target


def _filled(extent: int, spec: Tensor) -> str:
    """A storage whose gaps hold poison. A signalling NaN has to be given by its bits."""
    poison = poisoned(1, spec.dtype)
    if extent <= spec.numel or not spec.inexact or spec.dtype.itemsize == 1:
        return f"torch.full(({extent},), {literal(poison.item()) if extent > spec.numel else 0}, dtype={spec.dtype})"
    words = poison.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[spec.dtype.to_real().itemsize])
    return f"torch.full(({extent * len(words)},), {words[0].item():#x}, dtype={words.dtype}).view({spec.dtype})"


def _values(material: InputBuffers, name: str, sidecar: Sidecar) -> str:
    spec, values = material.specs[name], material.values[name]
    if spec.numel > HUGE and isinstance(spec.values, Drawn):
        period = period_of(spec)
        repeated = f"{tensor_literal(period, sidecar)}.repeat({spec.numel // len(period) + 1})"
        return f"{repeated}[:{spec.numel}].view({spec.shape})"
    if spec.numel > 256 and isinstance(spec.values, Drawn) and spec.dtype.is_floating_point:
        precision = torch.promote_types(spec.dtype, torch.float32) if spec.dtype.itemsize > 1 else torch.float32
        normal = torch.randn(spec.shape, generator=torch.Generator().manual_seed(spec.values.seed), dtype=precision)
        if torch.equal(normal.to(spec.dtype), values):
            seeded = f"torch.Generator().manual_seed({spec.values.seed})"
            return f"torch.randn({spec.shape}, generator={seeded}, dtype={precision}).to({spec.dtype})"
    return tensor_literal(values, sidecar)
