"""What the checks that call the subject more than once have in common."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from opparity._aten.precision import inexact, unit, wide
from opparity._cases import values
from opparity._cases.buffers import Inputs
from opparity._cases.case import Case, Opaque, Tensor, leaves
from opparity._cases.observation import Slot, as_tensor, identical
from opparity._checks import errors, repro_helpers
from opparity._checks.assertions import source, tensor_source
from opparity._checks.outcome import Mismatch
from opparity._checks.runs import Run, execute_alone
from opparity._checks.trial import Trial
from opparity._core.errors import summary
from opparity._core.vocabulary import Check
from opparity._judge.evidence import WIDTH

Values = dict[Slot, torch.Tensor]
_LEAST_ERROR = 1e-4
"""Generators hand out 24 bits or fewer, and samplers approximate, whatever the dtype."""


class Constant(NamedTuple):
    """A value that is the same in every run: an input as it was before the call, or an output's cotangent."""

    kind: str
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "argument" else f"the cotangent of result{self.name}"


Reading = Slot | Constant


def chosen(trial: Trial, period: int) -> bool:
    """True for given inputs, and for one other case in `period`. Shrinking keeps the seed that decides it."""
    return (trial.subject.op is None and not trial.case.varied) or trial.case.seed % max(period, 1) == 0


def budget(trial: Trial) -> int:
    return trial.settings.cases or trial.target.signatures * trial.target.draws


def values_of(run: Run) -> Values:
    """Copies of the outputs and gradients that hold numbers."""
    found = {slot: as_tensor(value) for slot, value in run.seen.items() if slot.kind in ("output", "gradient")}
    copied = {slot for slot, value in run.returned.items() if run.seen.get(slot) is not value}
    return {
        slot: value if slot in copied else value.clone()
        for slot, value in found.items()
        if value is not None and value.numel()
    }


class Raised(Exception):
    """The subject, which has worked once on these inputs, raised the cause of this."""

    def __init__(self, seed: int) -> None:
        self.seed = seed


def again(trial: Trial, seed: int) -> Values:
    try:
        return values_of(trial.again(seed, None))
    except Exception as error:
        raise Raised(seed) from error


def raises(trial: Trial, check: Check, raised: Raised) -> Mismatch | None:
    error, slots = errors.cause_of(raised.__cause__ or raised), list(values_of(trial.got))
    if errors.declined(error) or keeps_state(trial, slots[0]):
        return None
    proof = (
        *call_source(trial, slots),
        "for _ in range(8):",
        f"    torch.manual_seed({raised.seed})",
        "    call_again()",
    )
    message = f"a later call with the same inputs raises {summary(error)}"
    return Mismatch(check, "raises when repeated", message, proof, SETUP, raises=type(error).__name__)


def changed(first: Values, second: Values) -> list[Slot]:
    return [slot for slot, value in first.items() if slot in second and not identical(value, second[slot])]


def relative_error(trial: Trial, value: torch.Tensor) -> float:
    """What a few roundings can do to a value, or to a probability behind it."""
    dtypes = [value.dtype, *(tensor.dtype for tensor in trial.case.tensors.values())]
    coarsest = max([trial.grants.everywhere, *(unit(dtype) for dtype in dtypes if inexact(dtype))])
    return max(4 * coarsest, _LEAST_ERROR, trial.settings.rtol or 0)


def envelope(trial: Trial, slot: Slot) -> torch.Tensor:
    """The error that the judge would allow in each element under the reference's draws."""
    spread = trial.evidence.spread(slot, "quick") if slot in trial.evidence.values else torch.zeros(1)
    return WIDTH * spread + (trial.settings.atol or 0)


def difference(trial: Trial, slot: Slot, first: torch.Tensor, second: torch.Tensor) -> float | None:
    """The distance that rounding explains, if two results for the same call are further apart than that."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return 0
    a, b = first.to(wide(first.dtype)), second.to(wide(first.dtype))
    same = (a == b) | ((a != a) & (b != b))
    distance = ((a - b).abs().nan_to_num(torch.inf, torch.inf) if inexact(a.dtype) else ~same * 1.0).masked_fill(
        same, 0
    )
    if trial.random:
        size = a.abs().nan_to_num(0, 0, 0).max().item() if inexact(a.dtype) else 0
        allowed = relative_error(trial, first) * size + 2 * envelope(trial, slot).max().item() * inexact(a.dtype)
        return allowed if distance.max() > allowed else None
    deviations = (trial.verdict(slot, value).deviation for value in (second, first))
    return next((d.allowed for d in deviations if d and distance[d.index] > d.allowed), None)


def unrepeated(trial: Trial, check: Check, first: Values, second: Values, how: str, *between: str) -> Mismatch | None:
    """For two runs on the same inputs and seed. `between` is what a repro must do from one to the other."""
    for slot in changed(first, second):
        allowed = difference(trial, slot, first[slot], second[slot])
        if allowed is not None and not keeps_state(trial, slot):
            proof = (
                f"first = torch.as_tensor({source(slot)}).detach().clone()",
                *call_source(trial, [slot]),
                *between,
                f"torch.testing.assert_close(call_again()[0], first, rtol=0, atol={allowed:.3g}, equal_nan=True)",
            )
            return Mismatch(check, f"{slot.kind} not repeated", f"{slot} differs {how}", proof, SETUP)
    return None


def keeps_state(trial: Trial, slot: Slot) -> bool:
    """Whether the reference changes from call to call by design, as a module with a counter or a passed cache does."""
    eager, case = trial.eager, trial.case
    if trial.plain_eager and eager.call.owner is None and not leaves((case.args, case.kwargs), Opaque):
        return False
    before, fresh = values_of(eager), trial.reference.material.fresh(eager.device)
    tensors = eager.inputs.tensors | {name: fresh.tensors[name] for name in case.arguments}
    for tensor in tensors.values():
        if tensor.is_leaf:
            tensor.grad = None
        if case.heavy:
            # It may be the master copy by now.
            tensor.data = tensor.data.clone()
    cotangents = trial.reference.cotangents.fresh(eager.device)
    try:
        after = execute_alone(replace(eager, inputs=Inputs(tensors, {}), cotangents=cotangents), case.seed)
        keeps = slot in changed(before, values_of(after))
    except Exception:
        keeps = True
    if keeps:
        trial.notes.append("the reference keeps state from call to call, so the subject may too")
    return keeps


def function_source(function: Callable[..., Any]) -> list[str]:
    """Without annotations, which only lengthen a repro."""
    return ["", *without_annotations(ast.parse(inspect.getsource(function))).splitlines(), ""]


def without_annotations(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return ast.unparse(_WithoutAnnotations().visit(tree))


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value is not None
        return ast.copy_location(ast.Assign([node.target], node.value), node)


SETUP = (*function_source(repro_helpers.scaled_copy), "before = [scaled_copy(tensor) for tensor in [{inputs}]]")
"""Keeps the inputs as they were before the first call."""


def can_scale(spec: Tensor) -> bool:
    """Whether the operator accepts these values times any number between 0 and 1."""
    domain = spec.domain
    fixed = spec.dtype.itemsize == 1 or spec.storage is not None or domain.structure or domain.nonzero
    return spec.inexact and not fixed and domain.low <= 0 <= domain.high


def scaled(case: Case, factors: Mapping[str, float]) -> Case:
    return case.map(
        lambda name, spec: values.with_values(spec, values.peek(spec) * factors[name]) if name in factors else spec
    )


def cotangent_names(trial: Trial) -> dict[Slot, str]:
    """What a repro calls them."""
    numbered = enumerate(trial.reference.cotangents.specs)
    return {slot: f"cotangent{number or ''}" for number, slot in numbered if slot.kind == "output"}


def call_source(
    trial: Trial,
    slots: Sequence[Reading],
    factors: Mapping[str, float | str] | None = None,
    name: str = "call_again",
    parameters: str = "",
) -> Iterator[str]:
    """Defines a function that calls the subject on fresh copies of the inputs and returns these values."""
    case = trial.case
    yield ""
    yield f"def {name}({parameters}):"
    for index, argument in enumerate(case.arguments):
        factor = f", {factors[argument]}" if factors and argument in factors else ""
        yield f"    {argument} = scaled_copy(before[{index}]{factor})"
    yield "    result = run({inputs})"
    if case.backward is not None and any(slot.kind == "gradient" for slot in slots):
        if case.state:
            yield "    module.zero_grad()"
        names = cotangent_names(trial)
        reached = [slot for slot in names if getattr(trial.got.seen.get(slot), "requires_grad", False)]
        both = f"[{', '.join(map(source, reached))}], [{', '.join(names[slot] for slot in reached)}]"
        if case.backward.mode == "twice":
            yield f"    torch.autograd.backward({both}, retain_graph=True)"
        yield f"    torch.autograd.backward({both})"
    yield f"    return [torch.as_tensor(value).detach() for value in [{', '.join(_read(trial, s) for s in slots)}]]"
    yield ""


def _read(trial: Trial, reading: Reading) -> str:
    if isinstance(reading, Slot):
        return source(reading)
    if reading.kind == "cotangent":
        return cotangent_names(trial)[Slot("output", reading.name)]
    arguments = list(trial.case.arguments)
    return f"before[{arguments.index(reading.name)}]" if reading.name in arguments else tensor_source(reading.name)
