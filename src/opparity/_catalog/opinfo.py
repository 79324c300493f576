"""The bridge to OpInfo, PyTorch's own table of test samples, for the operators that have no native generator.

A sample gives the shapes and the arguments. Layouts, values, gradients and the judge are ours.
No rule here names an operator: each follows from OpInfo's own fields. What those miss is in `opinfo_results`.
"""

import builtins
import dis
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import ALL, Generate, Op, canonical_name, exists, resolve
from opparity._catalog.opinfo_results import DEFINED
from opparity._catalog.opinfo_samples import Freedom, Function, isolated, originals, samples
from opparity._torch_private import op_infos

FAMILY = "opinfo"
_EXACT_SHARE = 0.25


def available() -> bool:
    return importlib.util.find_spec("expecttest") is not None


def catalog_name(name: str) -> str:
    """OpInfo leaves out the `Tensor.` of a method, and sometimes the underscore of an in-place one."""
    name = canonical_name(name)
    return next((path for path in (name, f"Tensor.{name}", f"Tensor.{name}_") if exists(path)), name)


@functools.cache
def variants() -> dict[str, list[Any]]:
    """OpInfo's entries by their name in the catalog. There are none without the `opinfo` extra."""
    grouped: dict[str, list[Any]] = {}
    with isolated():
        for info in op_infos() if available() else ():
            grouped.setdefault(catalog_name(info.name), []).append(info)
    return grouped


@functools.cache
def entry(name: str) -> Op:
    infos = variants()[name]
    fn = None if exists(name) else _standalone(infos[0].op)
    dtypes = tuple(dtype for dtype in ALL if any(dtype in info.supported_dtypes("cpu") for info in infos))
    readings = _readings(infos[0], dtypes[0]) if dtypes else []
    freedom = Freedom(
        # Equal singular values or eigenvalues would leave more undefined than the readings remove.
        values=not readings,
        extremes=not _excused(infos, "test_compare_cpu"),
        layouts=not (_excused(infos, "test_noncontiguous_samples") or _depends_on_strides(name)),
        writes=name.endswith("_") and not name.endswith("__"),
    )
    generate = _generator(infos, fn or resolve(name), freedom)
    made = Op(
        name, FAMILY, generate, fn, dtypes, _defined_part(infos[0], readings), limits=_limits(infos), source="opinfo"
    )
    return replace(made, defined_part=DEFINED[name], earlier=(made.defined_part,)) if name in DEFINED else made


def _generator(infos: Sequence[Any], function: Function, freedom: Freedom) -> Generate:
    samples_in = functools.cache(lambda dtype: samples(infos, function, dtype, freedom))

    def generate(d: Draw) -> Arguments:
        # The reference rejects a call without arguments, which is how a dtype is left out.
        if not (usable := samples_in(d.dtype)):
            return call()
        sample = d.pick(*usable)
        return sample.exact if d.chance(_EXACT_SHARE) else sample.varied

    return generate


def _excused(infos: Sequence[Any], test: str) -> bool:
    """Whether PyTorch skips this test of its own in every dtype, or expects it to fail."""
    marks = (mark for info in infos for mark in info.decorators if getattr(mark, "test_name", None) == test)
    return any(
        mark.active_if is True
        and mark.dtypes is None
        and mark.device_type in (None, "cpu")
        and any(getattr(decorator, "__module__", "").startswith("unittest") for decorator in mark.decorators)
        for mark in marks
    )


def _depends_on_strides(name: str) -> bool:
    """In-place changes of shape, such as `resize_`, may read the storage and not the elements.

    `view_copy` is documented as `view`, which rejects most strides. Only eager's kernel takes them all.
    """
    packet = getattr(torch.ops.aten, name.removeprefix("Tensor."), None) if name.endswith("_") else None
    return name == "view_copy" or torch.Tag.inplace_view in getattr(getattr(packet, "default", None), "tags", ())


def _limits(infos: Sequence[Any]) -> dict[str, str]:
    limits = {}
    if not any(info.supports_out for info in infos):
        limits["out"] = "OpInfo lists no out= form"
    if all(info.inplace_variant is None for info in infos):
        limits["inplace"] = "OpInfo lists no in-place form"
    if all(info.error_inputs_func is None for info in infos):
        limits["errors"] = "OpInfo lists no invalid call, so the reference may not survive one"
    if infos[0].name.startswith("as_strided"):
        limits["vmap"] = "its result depends on the storage, which a batch lays out anew"
    return limits


def _readings(info: Any, dtype: torch.dtype) -> list[Function]:
    """OpInfo's ways of taking from a result what is well defined, such as the magnitudes of eigenvectors."""
    found: dict[CodeType, Function] = {}
    with isolated():
        for sample in originals(info, dtype):
            reading = sample.output_process_fn_grad
            if reading.__module__ == type(sample).__module__:
                break
            found[reading.__code__] = reading
    return [_standalone(reading) for reading in found.values()]


def _defined_part(info: Any, readings: Sequence[Function]) -> Function | None:
    # In torch 2.11 only the name tells.
    if getattr(info, "has_nondeterministic_output", "empty" in info.name):
        return without_contents
    # Such a wrapper makes the input symmetric or triangular, or clears masked results. One that seeds is not needed.
    wrapper = info.gradcheck_wrapper
    needed = wrapper is not type(info).gradcheck_wrapper and "seed" not in wrapper.__name__
    if not (needed or readings):
        return None
    wrapper, short_name = _standalone(wrapper) if needed else None, info.name.rpartition(".")[2]

    def well_defined(op: Function, *args: Any, **kwargs: Any) -> Any:
        def named(*args: Any, **kwargs: Any) -> Any:
            return op(*args, **kwargs)

        # A wrapper may go by the operator's name, which another implementation need not have.
        named.__name__ = short_name
        result = wrapper(named, *args, **kwargs) if wrapper else op(*args, **kwargs)
        return [reading(result) for reading in readings] if readings else result

    return well_defined


def without_contents(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.zeros_like(op(*args, **kwargs))


def _standalone(value: Any) -> Any:
    """A helper of OpInfo's as a function of this module, so that a repro holds its source and does not import it."""
    if not isinstance(value, FunctionType) or not value.__module__.startswith("torch.testing"):
        return value
    names = {name: _standalone(value.__globals__[name]) for name in _globals(value.__code__) & value.__globals__.keys()}
    cells = tuple(CellType(_standalone(cell.cell_contents)) for cell in value.__closure__ or ())
    names |= {"__name__": __name__, "__builtins__": builtins}
    copy = FunctionType(value.__code__, names, value.__name__, value.__defaults__, cells)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _globals(code: CodeType) -> set[str]:
    return {step.argval for part in _nested(code) for step in dis.get_instructions(part) if "GLOBAL" in step.opname}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
