"""Shrinks programs by their steps, names the operators that are left, and hands a lone one to its own entry."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Form, Program, Step, Tensor, Var, leaves, substitute
from opparity._cases.values import with_values
from opparity._catalog import aliasing, lookup
from opparity._catalog.tracing import Composite, held
from opparity._checks.calls import method_name
from opparity._checks.outcome import Failure
from opparity._core.vocabulary import Check
from opparity._explain import edits
from opparity._explain.conditions import Condition
from opparity._explain.edits import Edit
from opparity._explain.shrink_cache import Evaluate, ShrinkCache, only_where

_VIEWS = {"getitem", "select", "transpose", "t", "permute", "movedim", "unsqueeze", "unflatten", "diagonal", "chunk"}
_TRIED_AT_ONCE = 8


def is_generated(case: Case) -> bool:
    """Whether it is a catalog program. Others are joined from a batch, and their steps may call the user's code."""
    return case.program is not None and isinstance(lookup.native().get(case.op), Composite)


def oddities(case: Case) -> int:
    """A program's share of a case's complexity, apart from its length."""
    return 0 if case.program is None else len(case.program.returns) + sum(len(s.kwargs) for s in case.program.steps)


def guarded(evaluate: Evaluate, failure: Failure) -> Evaluate:
    """Leaves out the variations that have an undefined write, as a copy has once its `clone` is gone."""
    program = failure.case.program
    if not (program and is_generated(failure.case) and any(map(aliasing.writes, program.steps))):
        return evaluate

    return only_where(lambda case: _values(case, _device(failure)) is not None, evaluate)


def reduced(cache: ShrinkCache, failure: Failure) -> Failure:
    """The failure with as few steps as it needs: cut at the first wrong value, then take steps away."""
    best = replace(failure, case=failure.ran)
    best = _first_failing(cache, best, [_plain(best)]) or best
    best = _first_failing(cache, best, sorted(_prefixes(best), key=_length)) or best
    while shorter := _first_failing(cache, best, sorted(_shorter(best), key=_length)):
        best = shorter
    return best


def simplifications(case: Case) -> Iterator[Edit]:
    """Edits that keep every step: one optional argument less."""
    for number, step in enumerate(case.program.steps if case.program else ()):
        yield from (_without_step_keyword(number, name) for name in step.kwargs)


def joined(cases: Sequence[Case]) -> Case | None:
    """The calls of one graph as a program, for a failure that none shows alone. None if the first cannot be a step."""
    usable = [case for case in cases if not (case.state or case.construction or case.program or case.placement)]
    usable = [case for case in usable if not (case.transform or case.history)]
    if not usable or usable[0] is not cases[0]:
        return None
    inputs = sum(len(case.arguments) for case in usable)
    tensors: list[Tensor] = []
    steps: list[Step] = []
    returns = []

    def add(step: Step) -> Var:
        steps.append(step)
        return Var(inputs + len(steps) - 1)

    for number, case in enumerate(usable):
        first = len(tensors)

        def operand(tensor: Tensor, case: Case = case, number: int = number, first: int = first) -> Any:
            tensors.append(tensor if tensor.storage is None else replace(tensor, storage=tensor.storage + 100 * number))
            var = Var(len(tensors) - 1)
            produced = var.index == first if case.producer == "neg" else case.producer and tensor.requires_grad
            return add(Step(str(case.producer), (var,))) if produced else var

        args, kwargs = substitute((case.args, case.kwargs), Tensor, operand)
        method = method_name(case)
        returns.append(add(Step(f"Tensor.{method}" if method else case.op, args, kwargs)))
    lead = cases[0]
    program = Program(tuple(steps), tuple(returns))
    whole = Case(lead.op, tuple(tensors), program=program, backward=lead.backward, seed=lead.seed)
    # A `neg` producer's tensor is stored negated. As an explicit step, it needs those stored values.
    stored = iter([values for case in usable for values in InputBuffers.of(case).values.values()])
    return whole.map(lambda _, tensor: with_values(tensor, next(stored)))


def condition(case: Case) -> Condition:
    """The operators of a shrunk program. Another program meets it if they feed each other in the same way."""
    links = _links(case)
    names = [_short(step.op) for step in _operators(case)]
    text = f"{', '.join(names[:-1])} and {names[-1]} are in one graph" if len(names) > 1 else f"{names[0]} is called"
    text += " with a constant weight" if case.state else ""
    key = " ".join(sorted({_kind(step) for step in _operators(case)}))
    return Condition(text, f"operators {key}", lambda other: links <= _links(other))


def single_call(case: Case) -> Case | None:
    """A program of one step as an ordinary case, if the catalog has that operator."""
    if case.program is None or not is_generated(case) or len(case.program.steps) != 1 or case.state:
        return None
    if case.transform or case.history:
        return None
    (step,) = case.program.steps
    spelling = _entry_for(step.op)
    if spelling is None:
        return None
    reads = _reads(step)

    def operand(var: Var) -> Tensor:
        tensor: Tensor = case.args[var.index]
        return replace(tensor, storage=1 + var.index) if reads.count(var) > 1 and tensor.storage is None else tensor

    args, kwargs = substitute((step.args, step.kwargs), Var, operand)
    op, form = spelling
    return Case(op, args, kwargs, form=form, producer=case.producer, backward=case.backward, seed=case.seed)


def _entry_for(name: str) -> tuple[str, Form] | None:
    entries, method = lookup.native(), name.removeprefix("Tensor.")
    spellings: list[tuple[str, Form]] = [
        ("Tensor.__getitem__" if name == "getitem" else name, "function"),
        (method, "method"),
        (method.removesuffix("_"), "inplace"),
    ]
    return next(((op, form) for op, form in spellings if op in entries and form in entries[op].forms), None)


def _first_failing(cache: ShrinkCache, best: Failure, candidates: Iterable[Case]) -> Failure | None:
    distinct = {case.signature: case for case in candidates if case.signature != best.case.signature}
    cases = [case for case in distinct.values() if not is_generated(case) or _values(case, _device(best))]
    width = min(cache.budget.width, _TRIED_AT_ONCE)
    for start in range(0, len(cases), width):
        if failure := next(filter(None, cache.failures(cases[start : start + width])), None):
            return failure
    return None


def _length(case: Case) -> tuple[int, int, int]:
    return len(_program(case).steps), len(case.args), oddities(case)


def _plain(failure: Failure) -> Case:
    """Layouts, and a gradient where one is not at fault, only stand in the way of taking steps out."""
    case = failure.case if failure.mismatch.check is Check.GRADIENT else edits.without_backward(failure.case)
    for name, tensor in case.arguments.items():
        case = (tensor.storage is None and edits.contiguous(name)(case)) or case
    return replace(case, producer=None)


def _prefixes(failure: Failure) -> Iterator[Case]:
    """The program up to each step, returning that step's result. A wrong input needs nothing returned."""
    case, program = failure.case, _program(failure.case)
    for number, step in enumerate(program.steps):
        returns: tuple[Var, ...] = (Var(len(case.args) + number),)
        if aliasing.writes(step):
            returns = () if failure.mismatch.check is Check.MUTATION else tuple(_reads(step)[:1])
        if (prefix := _tidied(case, Program(program.steps[: number + 1], returns))) and _operators(prefix):
            yield prefix


def _shorter(failure: Failure) -> Iterator[Case]:
    case, program = failure.case, _program(failure.case)
    values = (is_generated(case) and _values(case, _device(failure))) or ()
    candidates = [without_step(number)(case) for number in range(len(program.steps))]
    for number, value in enumerate(values[len(case.args) :]):
        if isinstance(value, torch.Tensor):
            candidates.append(_as_input(case, number, value))
    if len(program.returns) > 1:
        fewer = (tuple(var for var in program.returns if var != gone) for gone in program.returns)
        candidates += [_tidied(case, replace(program, returns=returns)) for returns in fewer]
    return (candidate for candidate in candidates if candidate and _operators(candidate))


def without_step(number: int) -> Edit:
    """Drop one step of a program. Whatever read its result reads its first operand instead."""

    def edit(case: Case) -> Case | None:
        program = _program(case)
        operands = _reads(program.steps[number])
        return _tidied(case, program, {len(case.args) + number: operands[0]}) if operands else None

    return edit


def _as_input(case: Case, number: int, value: torch.Tensor) -> Case | None:
    """The step's result comes in from outside, with the values that it had. A write gives them to its target."""
    step, index = _program(case).steps[number], len(case.args) + number
    spec = Tensor(tuple(value.shape), value.dtype, requires_grad=value.requires_grad)
    spec = spec if value.is_meta else with_values(spec, value)
    if not aliasing.writes(step):
        return _tidied(case, _program(case), {index: spec})
    target = _reads(step)[0]
    return _tidied(case, _program(case), {index: target, target.index: spec})


def _without_step_keyword(number: int, name: str) -> Edit:
    def edit(case: Case) -> Case | None:
        steps = list(_program(case).steps)
        if number >= len(steps) or name not in steps[number].kwargs or leaves(steps[number].kwargs[name], Var):
            return None
        steps[number] = replace(steps[number], kwargs={k: v for k, v in steps[number].kwargs.items() if k != name})
        return replace(case, program=replace(_program(case), steps=tuple(steps)), choices=())

    return edit


def _tidied(case: Case, program: Program, instead: dict[int, Var | Tensor] | None = None) -> Case | None:
    """The case with some values replaced, and without the steps, inputs and weights that nothing needs any more."""
    instead = instead or {}
    nodes: dict[int, Step | Tensor] = dict(enumerate((*case.args, *program.steps)))
    nodes |= {index: spec for index, spec in instead.items() if isinstance(spec, Tensor)}
    moved = {index: var for index, var in instead.items() if isinstance(var, Var)}

    def source(var: Var) -> int:
        return moved.get(var.index, var).index

    needed = set(map(source, program.returns))
    for index, node in reversed(nodes.items()):
        if isinstance(node, Step) and index not in moved and (index in needed or aliasing.writes(node)):
            needed |= {index, *map(source, _reads(node))}
    inputs = {index: node for index, node in nodes.items() if index in needed and isinstance(node, Tensor)}
    steps = {index: node for index, node in nodes.items() if index in needed and isinstance(node, Step)}
    numbers = {index: Var(position) for position, index in enumerate((*inputs, *steps))}

    def renumbered(value: Any) -> Any:
        return substitute(value, Var, lambda var: numbers[source(var)])

    kept = tuple(Step(step.op, renumbered(step.args), renumbered(step.kwargs)) for step in steps.values())
    tidy = replace(
        case,
        args=tuple(inputs.values()),
        program=Program(kept, tuple(dict.fromkeys(renumbered(program.returns)))),
        producer=case.producer if 0 in inputs else None,
        placement=case.placement if list(inputs) == list(range(len(case.args))) else _placement(case, list(inputs)),
        choices=(),
    )
    return _with_needed_weights(tidy) if kept else None


def _placement(case: Case, kept: Sequence[int]) -> dict[str, str]:
    """Arguments are named by their position, so a placement has to follow its tensor to its new name."""
    old = list(case.arguments)
    new = list(replace(case, args=(case.args[0],) * len(kept)).arguments) if case.placement else []
    pairs = ((name, old[index]) for name, index in zip(new, kept, strict=False) if index < len(old))
    weights = ((name, name) for name in case.placement if name not in old)
    return {name: case.placement[before] for name, before in (*pairs, *weights) if before in case.placement}


def _with_needed_weights(case: Case) -> Case:
    if case.construction is None or not is_generated(case):
        return case
    weights = {step.args[0]: _weight(case, step) for step in _program(case).steps if step.op == case.op}
    state, construction = held({name: case.state[key] for name, key in weights.items()})
    return replace(case, state=state, construction=construction)


def _weight(case: Case, step: Step) -> str:
    return next(key for key in case.state if key.rpartition(".")[2] == step.args[0])


def _device(failure: Failure) -> str:
    """This process runs the steps, so after a death it runs them without their kernels."""
    return "meta" if failure.mismatch.symptom in ("crash", "timeout") else "cpu"


def _values(case: Case, device: str) -> list[Any] | None:
    """Every value of a catalog program as it was when made. None if eager rejects it or leaves it undefined."""
    tensors = InputBuffers(case.tensors).fresh(device).tensors
    inputs = (tensors[name] for name in case.arguments)
    with torch.enable_grad():
        # Behind a producer, a write goes to its result and not to the leaf.
        values: list[Any] = [tensor.clone() if case.producer and tensor.requires_grad else tensor for tensor in inputs]
    snapshots = list(values)
    try:
        for step in _program(case).steps:
            args, kwargs = substitute((step.args, step.kwargs), Var, lambda var: values[var.index])
            with torch.enable_grad():
                own = step.op == case.op
                values.append(tensors[f"self.{_weight(case, step)}"] if own else aliasing.run_step(step, args, kwargs))
                snapshots.append(substitute(values[-1], torch.Tensor, torch.clone))
    except Exception:
        return None
    return snapshots


def _links(case: Case) -> set[tuple[str, str]]:
    """Each kind of operator with itself, and with each kind whose result reaches it."""
    links: set[tuple[str, str]] = set()
    before: dict[int, set[str]] = {}
    for index, step in enumerate(case.program.steps if case.program else (), len(case.args)):
        if step.op != case.op:
            before[index] = {_kind(step)}.union(*(before.get(var.index, ()) for var in _reads(step)))
            links |= {(earlier, _kind(step)) for earlier in before[index]}
    return links


def _kind(step: Step) -> str:
    """Which view it takes to bring a fault about is usually chance."""
    return "view" if _short(step.op) in _VIEWS else _short(step.op)


def _short(name: str) -> str:
    return name.rpartition(".")[2].replace("__setitem__", "setitem")


def _operators(case: Case) -> list[Step]:
    return [step for step in _program(case).steps if step.op != case.op or not is_generated(case)]


def _reads(step: Step) -> list[Var]:
    return leaves((step.args, step.kwargs), Var)


def _program(case: Case) -> Program:
    assert case.program is not None
    return case.program
