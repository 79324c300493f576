"""Runs the reference once and writes down its operators, so any Python control flow is followed as it was taken."""

from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from opparity import _torch_private as private
from opparity._cases import given
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Tensor, Var, leaves, substitute
from opparity._checks.reference import CallConvention, stage
from opparity._checks.runs import Cotangents, Run, execute
from opparity._checks.subject import Subject
from opparity._locate import watching
from opparity._locate.nonfinite import NonFinite, kinds_in
from opparity._locate.places import Places
from opparity._locate.trace import Operation, Trace


def trace_of(subject: Subject, case: Case) -> tuple[Trace, NonFinite]:
    """The trace, and where non-finite values first appear. The model runs on copies, on the CPU."""
    run = stage(subject, subject.function, case, InputBuffers.of(case), CallConvention())
    tracer = _Tracer(run)

    def forward(*tensors: torch.Tensor) -> list[Any]:
        with private.uncompiled(), tracer.places.followed(), tracer:
            return [run.call.forward(*tensors)]

    with torch.inference_mode(False), torch.set_grad_enabled(case.backward is not None):
        execute([run], forward, case.seed, Cotangents(case))
    outputs = [value for value in run.of_kind("output").values() if isinstance(value, torch.Tensor)]
    tracer.trace.outputs = {tracer.numbers[tensor] for tensor in outputs if tensor in tracer.numbers}
    tracer.non_finite.returned({str(slot): value for slot, value in run.seen.items() if slot.kind != "input"})
    return tracer.trace, tracer.non_finite


class _Tracer(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.trace, self.non_finite = Trace(run.case.seed), NonFinite()
        self.places = Places(run.call.owner)
        self.numbers: Any = WeakIdKeyDictionary()
        for name, tensor in run.inputs.tensors.items():
            if tensor not in self.numbers:
                self._add(tensor, replace(run.case.tensors[name], storage=None))
                self.trace.weights |= set() if name in run.case.arguments else {self.numbers[tensor]}
                self.non_finite.given(name.removeprefix("self."), tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        step = watching.step_of(function, args, kwargs)
        if step is None and getattr(function, "__name__", "") in ("__get__", "__set__"):
            return function(*args, **kwargs)
        tensors = leaves((args, kwargs), torch.Tensor)
        call = function, *substitute((args, kwargs), torch.Tensor, self._variable)
        data = step and watching.with_tensors(step, self._variable)
        writes, state = watching.Writes(step, tensors), torch.get_rng_state()
        held = kinds_in(tensors) if data else set()
        returned = function(*args, **kwargs)
        results, written = watching.tensors_in(returned), writes.seen()
        unchanged = bool(args) and returned is args[0] and (step is None or step.op.startswith("Tensor."))
        if not written and (not results or unchanged):
            return returned
        rewritten = {self.numbers[tensor]: self._add(tensor) for tensor in written}
        positions = _positions(returned, results)
        made = dict(zip(map(self._add, results), positions or [None] * len(results), strict=True))
        operation = Operation(
            len(self.trace.operations),
            step.op if step else watching.name_of(function) or getattr(function, "__name__", "a call"),
            call,
            data if positions is not None and all(map(given.is_dense, results)) else None,
            made,
            {new: old for old, new in rewritten.items()},
            self.places.here(),
            takes_gradient=any(tensor.requires_grad for tensor in (*results, *written)),
            random=not torch.equal(state, torch.get_rng_state()),
            autocast=torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            narrows_to=None if written else watching.autocast_dtype(tensors, results),
        )
        self.trace.operations.append(operation)
        if data:
            where = f"at {operation.name} in {operation.place}"
            self.non_finite.made(where, held, leaves((args, kwargs), float), [*results, *written])
        return returned

    def _variable(self, tensor: torch.Tensor) -> Var:
        """A tensor that nothing recorded has made is one that the model holds or closes over."""
        if tensor not in self.numbers:
            if given.is_dense(tensor):
                self._add(tensor, given.from_tensor(tensor))
            else:
                self.trace.foreign[self._add(tensor)] = tensor
            if isinstance(tensor, torch.nn.Parameter):
                self.trace.weights.add(self.numbers[tensor])
        return Var(self.numbers[tensor])

    def _add(self, tensor: torch.Tensor, spec: Tensor | None = None) -> int:
        self.numbers[tensor] = len(self.trace.values)
        self.trace.values.append(spec or watching.outline(tensor))
        return self.numbers[tensor]


def _positions(returned: Any, results: list[torch.Tensor]) -> list[int | None] | None:
    """Where each tensor lies in what was returned. None if some lie deeper than a program can fetch them."""
    if not results or isinstance(returned, torch.Tensor):
        return [None] * len(results)
    flat: list[int | None] = [index for index, item in enumerate(returned) if isinstance(item, torch.Tensor)]
    return flat if len(flat) == len(results) else None
