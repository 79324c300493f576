"""Runs the reference once and writes down its operators, so any Python control flow is followed as it was taken."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from opparity import _torch_private as private
from opparity._cases import given, tree
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Step, Tensor, Var, leaves, substitute
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import Cotangents, Run, execute
from opparity._checks.subject import Function, Subject
from opparity._locate import watching
from opparity._locate.nonfinite import NonFinite, kinds_in
from opparity._locate.places import Places
from opparity._locate.trace import Operation, Trace
from opparity._torch_private import compilers

_ESCAPES = ("numpy", "__array__", "data_ptr", "__dlpack__", "__cuda_array_interface__")
_HOOKS = ("register_hook",)


class Traced(NamedTuple):
    trace: Trace
    non_finite: NonFinite
    """Where non-finite values first appear."""
    outputs: dict[str, Any]
    """What the model returned, by path."""


def trace_of(subject: Subject, function: Function, case: Case, replayable: bool = False) -> Traced:
    """Runs the subject's function or its reference on copies, on the CPU.

    In a `replayable` trace, whatever PyTorch's operators alone would not repeat is one operation: an autograd function,
    or a module that computes outside PyTorch.
    """
    run = stage(subject, function, case, InputBuffers.of(case), CallConvention())
    tracer = _trace(run, replayable, set())
    if tracer.escaping:
        run = stage(subject, function, case, InputBuffers.of(case), CallConvention())
        tracer = _trace(run, replayable, tracer.escaping)
    outputs = {slot.name: value for slot, value in run.of_kind("output").items()}
    tensors = {slot.name: v for slot, v in run.returned.items() if slot.kind == "output" and torch.is_tensor(v)}
    tracer.trace.outputs = {path: tracer.variable(tensor).index for path, tensor in tensors.items()}
    tracer.non_finite.returned({str(slot): value for slot, value in run.seen.items() if slot.kind != "input"})
    return Traced(tracer.trace, tracer.non_finite, outputs)


def _trace(run: Run, replayable: bool, whole: set[str]) -> "_Tracer":
    tracer, case = _Tracer(run, replayable, whole), run.case

    def forward(*tensors: torch.Tensor) -> list[Any]:
        with compilers.uncompiled(), tracer.following():
            if "" in whole:
                args, kwargs = run.call.build(tensors)
                return [tracer.record(run.call.function, run.call.function, args, kwargs, "forward")]
            return [run.call.forward(*tensors)]

    with torch.inference_mode(False), torch.set_grad_enabled(case.backward is not None):
        execute([run], forward, case.seed, Cotangents(case))
    return tracer


class _Tracer(TorchFunctionMode):
    def __init__(self, run: Run, replayable: bool, whole: set[str]) -> None:
        """`whole` are the modules to take as one operation each."""
        super().__init__()
        self.trace, self.non_finite = Trace(run.case.seed), NonFinite()
        self.places = Places(run.call.owner)
        self.escaping: set[str] = set()
        """The modules whose values leave PyTorch."""
        self._replayable, self._whole, self._trains = replayable, whole, run.case.backward is not None
        self._numbers: Any = WeakIdKeyDictionary()
        self._memories: Any = WeakIdKeyDictionary()
        self._inside, self._draws, self._undo = False, 0, contextlib.ExitStack()
        own_names = {theirs: own for own, theirs in run.names.items()}
        for name, tensor in run.inputs.tensors.items():
            if tensor not in self._numbers:
                self._add(tensor, replace(run.case.tensors[name], storage=None))
                self.non_finite.given(name.removeprefix("self."), tensor)
            if name in run.case.arguments:
                self.trace.inputs[name] = self._numbers[tensor]
            else:
                name = name.removeprefix("self.")
                self.trace.weights[self._numbers[tensor]] = own_names.get(name, name)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with self._undo, self.places.followed(self._returned), self:
            if self._replayable:
                self._undo.enter_context(private.through_custom_functions(self._custom_function))
                self._undo.enter_context(register_module_forward_pre_hook(self._before_module))
            yield

    def _custom_function(self, kind: Any, apply: Function, args: Any, kwargs: Any) -> Any:
        return self.record(apply, private.public_apply(kind, apply), args, kwargs, f"{kind.__name__}.apply")

    def _before_module(self, module: torch.nn.Module, _: Any) -> None:
        """A module's children are wrapped, since its own `forward` has been looked up by now."""
        parent = self.places.here().module
        for name, part in module.named_modules() if self._whole and not self._inside else ():
            if f"{parent}.{name}".strip(".") in self._whole and name and "forward" not in vars(part):
                record = functools.partial(self.record, part.forward, part.forward, name=type(part).__name__)
                vars(part)["forward"] = lambda *args, record=record, **kwargs: record(args, kwargs)
                self._undo.callback(vars(part).pop, "forward")

    def _returned(self, path: str, result: Any) -> None:
        first = next(iter(tree.tensors_in(result)), None)
        if first is not None and first in self._numbers and not self._inside:
            self.trace.returns.append((path, self._numbers[first]))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        step = None if self._inside else watching.step_of(function, args, kwargs)
        if self._inside or (step is None and name in ("__get__", "__set__")):
            return function(*args, **kwargs)
        if self._replayable and name in _ESCAPES and args[0].is_floating_point():
            self.escaping.add(self.places.here().module)
        return self.record(function, function, args, kwargs, step.op if step else watching.name_of(function), step)

    def record(
        self, call: Function, function: Function, args: Any, kwargs: Any, name: str | None, step: Step | None = None
    ) -> Any:
        """Makes the `call`, and writes it down as one of `function`."""
        if self._inside:
            return call(*args, **kwargs)
        self._inside = True
        try:
            return self._record(call, function, args, kwargs, name or getattr(function, "__name__", "a call"), step)
        finally:
            self._inside = False

    def _record(self, call: Function, function: Function, args: Any, kwargs: Any, name: str, step: Step | None) -> Any:
        tensors = leaves((args, kwargs), torch.Tensor)
        spelled: Any = function, *substitute((args, kwargs), torch.Tensor, self.variable)
        data = step and watching.with_tensors(step, self.variable)
        writes, state = watching.Writes(step, tensors), torch.get_rng_state()
        held = kinds_in(tensors) if data and not self._replayable else set()
        returned = call(*args, **kwargs)
        found = [(path, leaf) for path, leaf in tree.flatten(returned) if isinstance(leaf, torch.Tensor)]
        results, written = [leaf for _, leaf in found], writes.seen()
        if self._replayable and self._trains and name.rpartition(".")[2] in _HOOKS:
            written = tensors
        unchanged = bool(args) and returned is args[0] and name.startswith("Tensor.")
        if not written and (not results or unchanged):
            return returned
        rewritten = {self._numbers[tensor]: self._add(tensor) for tensor in written}
        drew = not torch.equal(state, torch.get_rng_state())
        self._draws += drew
        flat = all(re.fullmatch(r"(\[\d+\])?", path) for path, _ in found)
        operation = Operation(
            len(self.trace.operations),
            name,
            spelled,
            {self._add(tensor): path for path, tensor in found},
            self.places.here(),
            {new: old for old, new in rewritten.items()},
            self._draws if drew else None,
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            hidden=self._trains and not torch.is_grad_enabled(),
            step=data if flat and all(map(given.is_dense, results)) else None,
            takes_gradient=any(tensor.requires_grad for tensor in (*results, *written)),
            narrows_to=None if written else watching.autocast_dtype(tensors, results),
        )
        self.trace.operations.append(operation)
        if data and not self._replayable:
            where = f"at {operation.name} in {operation.place}"
            self.non_finite.made(where, held, leaves((args, kwargs), float), [*results, *written])
        return returned

    def variable(self, tensor: torch.Tensor) -> Var:
        """A tensor that nothing recorded has made is one that the model holds or closes over."""
        if tensor not in self._numbers:
            if given.is_dense(tensor):
                self._add(tensor, given.from_tensor(tensor))
            else:
                self.trace.foreign[self._add(tensor)] = tensor
            if (name := self.places.name_of(tensor)) or isinstance(tensor, torch.nn.Parameter):
                self.trace.weights[self._numbers[tensor]] = name or "weight"
        return Var(self._numbers[tensor])

    def _add(self, tensor: torch.Tensor, spec: Tensor | None = None) -> int:
        number = self._numbers[tensor] = len(self.trace.values)
        self.trace.values.append(spec or watching.outline(tensor))
        if given.is_dense(tensor):
            self.trace.memory[number] = self._memories.setdefault(tensor.untyped_storage(), number)
        return number
