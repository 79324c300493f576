"""One stored case, read and checked: plain data that is ready to be sent to a worker."""

import ast
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opparity._cases import codec
from opparity._cases.case import Case, Tensor
from opparity._cases.observation import Slot
from opparity._goldens import calls, schema
from opparity._goldens.arrays import Reader
from opparity._judge.evidence import Slope


@dataclass(frozen=True)
class Bounds:
    oracle: Tensor
    tensors: dict[str, Tensor]
    """Those of its envelope and its excuses, by key."""
    slope: Slope | None
    scatter: list[Tensor]


@dataclass(frozen=True)
class Value:
    stored: schema.Value
    tensor: Tensor | None
    plain: Any
    bounds: Bounds | None


@dataclass(frozen=True)
class Example:
    case: Case
    stored: schema.Example
    version: int
    size: int
    """The bytes of its tensors."""
    values: dict[Slot, Value] = field(default_factory=dict)
    cotangents: dict[Slot, Tensor] = field(default_factory=dict)
    storages: dict[str, Tensor] = field(default_factory=dict)
    reference_inputs: dict[str, Tensor] | None = None
    generator: tuple[Tensor, Tensor] | None = None
    """Its state before and after a random call."""


def load(stored: schema.Example, golden: schema.Golden, tensors: dict[str, bytes]) -> Example:
    """Raises ValueError with what is wrong. No tensor is made."""
    try:
        return _load(stored, golden, Reader(tensors))
    except (TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise ValueError(f"its arguments cannot be decoded ({error})") from None


def _load(stored: schema.Example, golden: schema.Golden, reader: Reader) -> Example:
    case = calls.load_call(stored.call, golden, reader)
    if (case.invalid is None) != (stored.error is None):
        raise ValueError("only an invalid call, and every one, has an expected error")
    own = {name: reader.spec(array) for name, array in (stored.reference_inputs or {}).items()}
    names = set(own or case.tensors)
    values = {_slot(value, names): _value(value, reader) for value in stored.values}
    cotangents = {_slot(each, names): calls.load_input(each.tensor, reader) for each in stored.cotangents}
    if stray := stored.storages.keys() - case.tensors.keys():
        raise ValueError(f"the call has no tensor {min(stray)}")
    storages = {name: reader.spec(array) for name, array in stored.storages.items()}
    generator = (reader.spec(stored.random.before), reader.spec(stored.random.after)) if stored.random else None
    return Example(case, stored, golden.version, reader.size, values, cotangents, storages, own or None, generator)


def _value(stored: schema.Value, reader: Reader) -> Value:
    if (stored.array is not None) != (stored.type in ("tensor", "numpy", "number")):
        raise ValueError(f"a value of type {stored.type} has the wrong parts")
    if stored.type == "unchanged" and stored.kind != "input":
        raise ValueError("only an input can be unchanged")
    tensor = reader.spec(stored.array) if stored.array else None
    if tensor and stored.strides is not None:
        tensor = replace(tensor, layout="given", given=reader.geometry(tensor, stored.strides, 0, None))
    plain = codec.decode(stored.plain, {})
    if not isinstance(plain, bool | int | str | bytes | torch.dtype | None):
        raise ValueError(f"a result cannot be a {type(plain).__name__}")
    return Value(stored, tensor, plain, _bounds(stored.bounds, reader) if stored.bounds else None)


def _bounds(stored: schema.Bounds, reader: Reader) -> Bounds:
    oracle, slope = reader.spec(stored.oracle), None
    keys = [*stored.envelope.values(), *(key for e in stored.excuses for key in (e.below, e.above, e.non_finite))]
    if found := stored.slope:
        if len(found.position) != oracle.ndim or any(i >= n for i, n in zip(found.position, oracle.shape, strict=True)):
            raise ValueError("a slope lies outside its gradient")
        slope = Slope(found.position, complex(found.gradient), complex(found.slope), found.uncertainty)
    scatter = [reader.spec(array) for array in stored.scatter or ()]
    if any(runs.dtype != torch.int8 or not runs.ndim or runs.shape[1:] != oracle.shape for runs in scatter):
        raise ValueError("the runs behind an envelope do not fit its value")
    return Bounds(oracle, {key: reader.bound(key, oracle.shape) for key in keys if key}, slope, scatter)


def _slot(stored: schema.Value | schema.Cotangent, names: set[str]) -> Slot:
    if not (_is_path(f"result{stored.name}") if stored.kind == "output" else stored.name in names):
        raise ValueError(f"the call has no {stored.kind} {stored.name!r:.80}")
    return Slot(stored.kind, stored.name)


def _is_path(text: str) -> bool:
    """A repro reads an output by this text, so it may hold nothing but literal keys and field names."""
    try:
        node = ast.parse(text, mode="eval").body
        if ast.unparse(node) != text:
            return False
        while isinstance(node, ast.Subscript | ast.Attribute):
            if isinstance(node, ast.Subscript):
                ast.literal_eval(node.slice)
            elif node.attr.startswith("__"):
                return False
            node = node.value
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return False
    return isinstance(node, ast.Name) and node.id == "result"
