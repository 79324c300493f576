"""A case to and from its stored form, and the limits on what a stored case may call."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from opparity._cases import codec, layouts
from opparity._cases.case import (
    Backward,
    Case,
    Construction,
    Domain,
    Opaque,
    Program,
    Record,
    Step,
    Tensor,
    Var,
    leaves,
)
from opparity._cases.values import values_of
from opparity._catalog import lookup
from opparity._goldens import schema
from opparity._goldens.arrays import Reader, Writer
from opparity._pipeline.context import RunContext
from opparity._pipeline.sources import Source

_OTHER_STEPS = {"getitem", "relu", "t", "_foreach_add_", "_foreach_copy_", "_foreach_mul_", "Tensor.clamp_min_"}
_OTHER_STEPS |= {"Tensor.relu_"}
"""Spellings that the catalog's programs use and that have no entry of their own."""
_CLASS = "class "


def store_input(tensor: Tensor, writer: Writer) -> schema.Input:
    strides, offset, extent = tensor.geometry
    return schema.Input(
        **structs.asdict(writer.add(values_of(tensor))),
        strides=strides,
        offset=offset,
        extent=extent,
        layout=tensor.layout,
        storage=tensor.storage,
        requires_grad=tensor.requires_grad,
        written=tensor.domain.written,
    )


def load_input(stored: schema.Input, reader: Reader) -> Tensor:
    """The layout keeps its name only while that still means the stored strides."""
    spec = reader.spec(stored)
    geometry = reader.geometry(spec, stored.strides, stored.offset, stored.extent)
    named = stored.layout in layouts.NAMES and layouts.applies(stored.layout, spec.shape)
    named = named and layouts.geometry(stored.layout, spec.shape) == geometry
    if stored.requires_grad and not spec.inexact:
        raise ValueError(f"a tensor of {stored.dtype} cannot take a gradient")
    return replace(
        spec,
        domain=Domain(written=stored.written),
        layout=stored.layout if named else "given",
        given=None if named else geometry,
        requires_grad=stored.requires_grad,
        storage=stored.storage,
    )


def store_call(case: Case, writer: Writer) -> schema.Call:
    """Raises TypeError for an argument that cannot be stored."""
    tensors: list[schema.Input] = []

    def number(tensor: Tensor) -> int:
        tensors.append(store_input(tensor, writer))
        return len(tensors) - 1

    def record(value: Any) -> dict[str, Any]:
        if isinstance(value, Record):
            return {"record": [value.kind.index, codec.encode(value.fields, record)]}
        if isinstance(value, Tensor):
            return {"tensor": number(value)}
        return {"var" if isinstance(value, Var) else "object": value.index}

    def arguments(call: Case | Step | Construction) -> dict[str, Any]:
        args = codec.encode(list(call.args), record)
        return {"args": args, "kwargs": {key: codec.encode(value, record) for key, value in call.kwargs.items()}}

    made, program = case.construction, case.program
    return schema.Call(
        **arguments(case),
        seed=case.seed,
        state={name: number(tensor) for name, tensor in case.state.items()},
        construction=schema.Construction(**arguments(made), training=made.training) if made else None,
        steps=[schema.Step(**arguments(step), op=step.op) for step in program.steps] if program else None,
        returns=tuple(var.index for var in program.returns) if program else (),
        tensors=tensors,
        form=case.form,
        out_layout=case.out_layout,
        producer=case.producer,
        backward=case.backward.mode if case.backward else None,
        cotangent_layout=case.backward.cotangent if case.backward else "contiguous",
        invalid=case.invalid,
        measure=case.measure,
    )


def load_call(call: schema.Call, golden: schema.Golden, reader: Reader) -> Case:
    """The operator is the golden's, so a case cannot name one of its own."""

    def index(body: Any, count: int, what: str) -> int:
        if type(body) is not int or not 0 <= body < count:
            raise ValueError(f"there is no {what} {body!r:.20}")
        return body

    def tensor(body: Any) -> Tensor:
        return load_input(call.tensors[index(body, len(call.tensors), "tensor")], reader)

    def opaque(body: Any) -> Opaque:
        return Opaque(index(body, len(golden.objects), "object"))

    def record(body: Any) -> Record:
        if not golden.objects[(kind := opaque(body[0])).index].startswith(_CLASS):
            raise ValueError("a record is made by something other than a class")
        return Record(kind, dict(codec.decode(body[1], given)))

    def arguments(stored: schema.Arguments, records: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(codec.decode(stored.args, records))
        return args, {key: codec.decode(value, records) for key, value in stored.kwargs.items()}

    def step(stored: schema.Step, known: int) -> Step:
        if not _may_be_a_step(stored.op):
            raise ValueError(f"it calls {stored.op}, which is not in the catalog")
        return Step(stored.op, *arguments(stored, {"var": lambda body: Var(index(body, known, "variable"))}))

    given: dict[str, Any] = {"tensor": tensor} | ({"object": opaque, "record": record} if golden.kind == "file" else {})
    made, program = call.construction, None
    if golden.kind == "file" and (
        made or call.steps is not None or call.form != "function" or call.invalid is not None
    ):
        raise ValueError("a subject file can only be called as it is")
    if call.steps is not None:
        steps = tuple(step(stored, len(call.args) + number) for number, stored in enumerate(call.steps))
        known = len(call.args) + len(steps)
        program = Program(steps, tuple(Var(index(number, known, "variable")) for number in call.returns))
    case = Case(
        golden.name,
        *arguments(call, given),
        state={name: tensor(number) for name, number in call.state.items()},
        construction=Construction(*arguments(made, {}), made.training) if made else None,
        program=program,
        form=call.form,
        out_layout=call.out_layout,
        producer=call.producer,
        backward=Backward(call.cotangent_layout, call.backward) if call.backward else None,
        invalid=call.invalid,
        seed=call.seed,
        measure=call.measure,
    )
    if len(case.tensors) != len(call.tensors):
        raise ValueError("its tensors do not match its arguments")
    return case


def arguments_of(context: RunContext, source: Source) -> tuple[list[str], set[str | bytes]]:
    """The kinds of a subject file's arguments that are not data, which stay in the file, and the texts in the rest."""
    subject = context.subject(source)
    assert subject.case is not None
    names = (_CLASS + each.__name__ if isinstance(each, type) else type(each).__name__ for each in subject.objects)
    return [schema.printable(name) for name in names], texts_in(subject.case)


def texts_in(case: Case) -> set[str | bytes]:
    """To a user's function, any of these could be a path."""
    return set(leaves((case.args, case.kwargs), (str, bytes)))


def retyped(example: schema.Example) -> schema.Example:
    """As it will read back, so that what cannot be read is never written."""
    return msgspec.json.decode(msgspec.json.encode(example), type=schema.Example)


def _may_be_a_step(name: str) -> bool:
    method = name.removeprefix("Tensor.")
    entry = lookup.native().get(method.removesuffix("_")) if method != name else None
    in_place = entry is not None and method.endswith("_") and "inplace" in entry.forms
    return name in lookup.native() or name in _OTHER_STEPS or in_place
