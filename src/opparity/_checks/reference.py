"""Running the reference: finding a form of the case that it accepts, and a way to call it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from opparity._aten.precision import is_float8, wide
from opparity._cases import tree
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Backward, Case, Domain, Drawn, Tensor, substitute
from opparity._cases.given import is_dense
from opparity._cases.observation import Slot, Staged, identical
from opparity._cases.values import values_of, with_values
from opparity._checks.calls import Call, CallForm, with_state
from opparity._checks.guards import Guards
from opparity._checks.runs import BackwardError, Cotangents, Run, execute_alone, renewed, written_to
from opparity._checks.subject import Function, Subject, module_of

Change = Callable[[str, torch.Tensor], torch.Tensor]
_AS_REFERENCE = CallForm(looped=True)
_CALLS_KEPT = 8


class Rejected(Exception):
    """The reference raised the cause of this in every way that it was called."""


@dataclass(frozen=True)
class CallConvention:
    """One way to hand the reference its arguments."""

    convert: Callable[[torch.Tensor], Any] | None = None
    device: str = "cpu"
    note: str | None = None


def stage(
    subject: Subject,
    function: Function,
    case: Case,
    material: InputBuffers,
    convention: CallConvention,
    change: Change | None = None,
    form: CallForm = _AS_REFERENCE,
) -> Run:
    """A run that is ready to start, on tensors of its own."""
    inputs = material.fresh(convention.device)
    if change is not None:
        changed: dict[int, torch.Tensor] = {}
        for name, tensor in dict(inputs.tensors).items():
            if id(tensor) not in changed:
                changed[id(tensor)] = change(name, tensor).requires_grad_(tensor.requires_grad)
            inputs.tensors[name] = changed[id(tensor)]
    names = {} if function is subject.function else subject.reference_names
    pure = function is subject.reference and subject.torch_reference
    if subject.op is None or case.construction or convention.convert or module_of(function):
        call = _call(subject, function, case, inputs.tensors, convention, form)
    elif (known := subject.calls.get(key := (id(function), subject.op.defined_part, case.signature, form))) is None:
        if len(subject.calls) >= _CALLS_KEPT:
            subject.calls.clear()
        call = subject.calls[key] = _call(subject, function, case, inputs.tensors, convention, form)
    else:
        call = known
    return Run(case, inputs, call, convention.device, subject=subject, names=names, pure=pure)


def _call(
    subject: Subject,
    function: Function,
    case: Case,
    tensors: dict[str, torch.Tensor],
    convention: CallConvention,
    form: CallForm,
) -> Call:
    is_subject = function is subject.function
    with subject.ambient() if case.construction else contextlib.nullcontext():
        function = with_state(function, case, tensors, {} if is_subject else subject.reference_names)
    picks = subject.binding and not is_subject and list(subject.binding.results.values())
    call = Call(
        _converting(_picking(function, picks) if picks else function, convention.convert),
        case,
        subject.objects,
        subject.op.defined_part if subject.op else None,
        form,
    )
    call.owner = module_of(function)
    return call


class LiveReference:
    """The reference's run of one case in working precision, and the means to run it again."""

    def __init__(
        self, subject: Subject, case: Case, convention: CallConvention, cotangents: Cotangents | None = None
    ) -> None:
        self.case, self.convention, self._subject = case, convention, subject
        self.material = InputBuffers.of(case)
        self._own_case = with_reference_state(subject, case)
        self._own_material = self.material if self._own_case is case else InputBuffers.of(self._own_case)
        self.cotangents = cotangents or Cotangents(case)
        if case.untied:
            # Fused attention does not compare the lengths of its keys and values, and overruns its buffers.
            with sdpa_kernel(SDPBackend.MATH):
                self.run(case.seed)
        self.eager = self.run(case.seed)
        if case.heavy and case.backward is None and convention.device == "cpu":
            _let_go_of_weights(self.eager, self._own_material)

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return self._own_material.values

    @property
    def differentiable(self) -> bool:
        return any(value is not None for value in self.eager.of_kind("gradient").values())

    @property
    def random(self) -> bool:
        """Whether the reference drew random numbers."""
        return self.eager.drew

    def run(self, seed: int) -> Run:
        subject = self._subject
        guards = Guards() if self.case.guarded and subject.reference is subject.function else None
        with guards or contextlib.nullcontext():
            run = self._execute(self._stage(None), seed, self.cotangents, copies=not subject.torch_reference)
        run.damage = guards.damaged() if guards else None
        return run

    def experiment(self, change: Change | None = None) -> Staged:
        run = self._stage(change)
        run.cotangents = self.cotangents.fresh(self.convention.device)
        pure = self._subject.torch_reference
        return Staged(run.inputs.tensors, lambda: self._execute(run, self.case.seed).seen, pure, run.cotangents)

    def _execute(self, run: Run, seed: int, settle: Cotangents | None = None, copies: bool = False) -> Run:
        subject = self._subject
        if run.pure:
            return execute_alone(run, seed, settle, copies)
        with subject.compilation.bypassed(subject.reference is subject.function):
            return execute_alone(run, seed, settle, copies)

    def under_vmap(self) -> Run:
        """Its run with `vmap` itself, for which a loop usually stands in."""
        run = stage(
            self._subject, self._subject.reference, self._own_case, self._own_material, self.convention, form=CallForm()
        )
        return self._execute(run, self.case.seed, self.cotangents)

    def after_its_history(self) -> Run:
        """The run that one copy of the reference makes when it has had the case's earlier calls."""
        subject, form = self._subject, CallForm(takes_scalars=True)
        calls = [with_reference_state(subject, call) for call in (*self.case.history, self.case)]
        run = stage(subject, subject.reference, calls[0], InputBuffers.of(calls[0]), self.convention, form=form)
        for call in calls[1:]:
            previous, run = self._execute(run, run.case.seed, copies=True), renewed(run, call, InputBuffers.of(call))
        with written_to([previous] if self.case.after_a_write else []):
            return self._execute(run, self.case.seed, self.cotangents, copies=True)

    def _stage(self, change: Change | None) -> Run:
        return stage(
            self._subject, self._subject.reference, self._own_case, self._own_material, self.convention, change
        )


def _let_go_of_weights(run: Run, material: InputBuffers) -> None:
    """A finished run's copy of each weight that it only read is replaced with the master copy."""
    returned = {id(value.untyped_storage()) for value in run.of_kind("output").values() if is_dense(value)}
    for name, spec in run.case.tensors.items():
        tensor, master = run.inputs.tensors[name], material.values[name]
        plain = name not in run.case.arguments and spec.layout == "contiguous" and spec.storage is None
        if plain and id(tensor.untyped_storage()) not in returned and identical(tensor.detach(), master):
            tensor.data = master


def run_reference(subject: Subject, case: Case, device: str) -> LiveReference:
    """The first form of the case that the reference accepts, called in the first way that works."""
    errors: list[BaseException] = []
    for number, convention in enumerate(_ways(subject, case, device)):
        # Each further way copies the inputs to float64, which is too dear to try on a large call that is just invalid.
        if case.large and errors and subject.ways_that_worked and number not in subject.ways_that_worked:
            continue
        for form in _forms(subject, case, convention, errors):
            try:
                reference = LiveReference(subject, form, convention)
            except Exception as error:
                errors.append((error.__cause__ or error) if isinstance(error, BackwardError) else error)
            else:
                subject.ways_that_worked.add(number)
                return reference
    raise Rejected from errors[0]


def _ways(subject: Subject, case: Case, device: str) -> Iterator[CallConvention]:
    if case.invalid is not None:
        # The meta device stands in for the subject's, to see whether PyTorch lets these operands be apart.
        yield CallConvention(device="meta" if any(tensor.on_host for tensor in case.tensors.values()) else "cpu")
        return
    yield CallConvention()
    if any(is_float8(tensor.dtype) for tensor in case.tensors.values()) and (
        device != "cpu" or not subject.own_reference
    ):
        yield CallConvention(lambda tensor: tensor.float() if is_float8(tensor.dtype) else tensor)
    if subject.user_reference or (subject.op is None and device != "cpu"):
        yield CallConvention(lambda tensor: tensor.to(wide(tensor.dtype)))
    if subject.user_reference:
        yield CallConvention(lambda tensor: tensor.detach().to(wide(tensor.dtype)))
        yield CallConvention(lambda tensor: tensor.detach().to(wide(tensor.dtype)).numpy())
    if device != "cpu" and (subject.op is None or subject.user_reference):
        yield CallConvention(device=device, note=f"the reference does not run on the CPU, so it ran on {device}")


def _forms(subject: Subject, case: Case, convention: CallConvention, errors: list[BaseException]) -> Iterator[Case]:
    """The case, then plainer forms of it. `errors` holds what the earlier ones raised."""
    if case.form == "out" and "out" not in case.kwargs:
        if (complete := with_out(subject, case, convention)) is not None:
            yield complete
    else:
        yield case
    if case.invalid is not None:
        return
    if errors and case.producer is None and "leaf Variable" in str(errors[-1]):
        case = replace(case, producer="clone")
        yield case
    if case.form != "function" and "out" not in case.kwargs:
        case = replace(case, form="function", out_layout="contiguous")
        yield case
    if case.backward is not None and case.backward.mode != "plain":
        case = replace(case, backward=Backward(case.backward.cotangent))
        yield case
    if case.backward is not None and subject.op is not None:
        yield replace(case.map(lambda _, tensor: replace(tensor, requires_grad=False)), backward=None)


def with_out(subject: Subject, case: Case, convention: CallConvention) -> Case | None:
    """The case with `out=` tensors of the shapes and dtypes that the plain call returns."""
    try:
        outputs = LiveReference(subject, replace(case, form="function"), convention).eager.of_kind("output")
    except Exception:
        return None
    if not outputs or not all(isinstance(value, torch.Tensor) for value in outputs.values()):
        return None
    specs = tuple(
        Tensor(tuple(value.shape), value.dtype, Drawn("wide", case.seed), Domain(written=True)).laid_out(
            case.out_layout
        )
        for value in outputs.values()
    )
    return replace(case, kwargs=case.kwargs | {"out": specs[0] if Slot("output", "") in outputs else specs})


def with_reference_state(subject: Subject, case: Case) -> Case:
    """A reference module has weights of its own. They take a gradient, and are varied, where their partners are."""
    if not subject.user_reference or subject.op is not None or not (case.state or subject.reference_state):
        return case

    def like(name: str, tensor: Tensor) -> Tensor:
        twin = case.state.get(name)
        takes = twin is not None and twin.requires_grad
        if case.varied and twin is not None and subject.case and twin.values != subject.case.state[name].values:
            tensor = with_values(tensor, values_of(twin).to(tensor.dtype))
        return replace(tensor, requires_grad=takes, storage=None if tensor.storage is None else -1 - tensor.storage)

    return replace(case, state={name: like(name, tensor) for name, tensor in subject.reference_state.items()})


def _picking(function: Function, paths: list[str]) -> Function:
    def picked(*args: Any, **kwargs: Any) -> list[Any]:
        result = function(*args, **kwargs)
        return [tree.follow(result, path) for path in paths]

    return picked


def _converting(function: Function, convert: Callable[[torch.Tensor], Any] | None) -> Function:
    if convert is None:
        return function

    def converted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), torch.Tensor, convert)
        return function(*args, **kwargs)

    return converted
