"""Joins the calls of one graph into a program, for a failure that none of them shows alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case, Program, Step, Tensor, Var, substitute
from opparity._cases.values import with_values
from opparity._checks.calls import method_name


def joined(cases: Sequence[Case]) -> Case | None:
    """None if the first case cannot be a step of a program."""
    usable = [case for case in cases if not (case.state or case.construction or case.program or case.placement)]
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
    return _with_stored_values(whole, usable)


def _with_stored_values(whole: Case, cases: Sequence[Case]) -> Case:
    """A `neg` producer's tensor is stored negated. As an explicit step, it needs those stored values."""
    stored = iter([values for case in cases for values in InputBuffers.of(case).values.values()])
    return whole.map(lambda _, tensor: with_values(tensor, next(stored)))
