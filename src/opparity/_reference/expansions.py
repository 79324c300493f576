"""The steps inside a fused operator: by PyTorch's decomposition, and by the formula in its manual."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten.precision import inexact
from opparity._cases.case import substitute
from opparity._reference.invoking import Arguments, invoke
from opparity._reference.tape import Node, Recorder, Ref, Tape

Evaluate = Callable[[Tape, Sequence[Ref]], list[torch.Tensor]]


@dataclass(frozen=True)
class Expansion:
    """Recorded on the arguments that the operator first had."""

    tape: Tape
    results: list[Ref]
    places: list[int]
    """Which of the operator's results these are."""
    exact: list[torch.Tensor]
    as_documented: bool
    """The manual's formulas explain rounding. They do not excuse an overflow, which every library avoids."""


def expansions(node: Node, arguments: Arguments, evaluate: Evaluate) -> list[Expansion]:
    if node.semantics.only_formula:
        return []
    decomposition, formula = private.decomposition(node.op), node.semantics.formula
    if node.written and (pure := private.functional_form(node.op)) not in (None, node.op):
        # In-place and out= forms round as the function does, and few have a decomposition of their own.
        arguments = private.without_outs(node.op, arguments)
        # An in-place `_foreach_` operator returns None, which its function does not.
        results = node.results[:-1] if node.results[-1] is None else node.results
        node, decomposition, formula = replace(node, written=(), results=results), pure, None
    elif hasattr(torch.ops.prims, node.semantics.name):
        decomposition = None
    elif decomposition is None and private.op_name(node.op).startswith("aten::_foreach_") and node.semantics.pointwise:
        decomposition = _item_by_item(getattr(torch.ops.aten, node.semantics.name))
    arguments = substitute(arguments, torch.Tensor, torch.Tensor.contiguous)
    ways = [(decomposition, False), (formula, True)]
    found = (_recorded(node, arguments, function, documented, evaluate) for function, documented in ways if function)
    return [expansion for expansion in found if expansion]


def _item_by_item(plain: Any) -> Callable[..., Any]:
    """A `_foreach_` operator as calls of the plain one, which takes its factor by name."""

    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "default" not in plain.overloads():
            return plain(*args, **kwargs)
        names = (parameter.name for parameter in private.parameters(plain.default))
        return plain.default(**dict(zip(names, args, strict=False)), **kwargs)

    def for_each(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        rows = zip(*(each if isinstance(each, list) else itertools.repeat(each) for each in args), strict=False)
        return [call(*row, **kwargs) for row in rows]

    return for_each


def _recorded(
    node: Node, arguments: Arguments, function: Callable[..., Any], as_documented: bool, evaluate: Evaluate
) -> Expansion | None:
    recorder = Recorder()
    try:
        results = recorder.record(lambda: invoke(node, arguments, function))
        pairs = list(zip(node.results, results, strict=not as_documented))
        places = [place for place, (ref, _) in enumerate(pairs) if ref and inexact(ref.dtype)]
        if any(pairs[place][0].shape != tuple(results[place].shape) for place in places):  # type: ignore[union-attr]
            return None
        if not all(inexact(results[place].dtype) for place in places):
            # A comparison gives booleans, which its in-place form stores as numbers.
            return None
        refs = recorder.finish([results[place] for place in places])
        return Expansion(recorder.tape, refs, places, evaluate(recorder.tape, refs), as_documented)
    except Exception:
        # Decompositions are written for tracing and reject some real calls. The operator then stays whole.
        return None
