"""Finds what each operator of a tape leaves open, and follows it to the values that depend on it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from opparity import _torch_private as private
from opparity._aten.precision import differs, inexact
from opparity._aten.undefined import Arguments, Call, Choice, Results
from opparity._cases.case import leaves
from opparity._cases.observation import Slot
from opparity._reference.invoking import invoke, widened
from opparity._reference.memory import Diverged
from opparity._reference.replay import Evaluate, Hook
from opparity._reference.tape import Node, Ref


class Audit:
    """A hook for an exact replay, which shows every call to the finders that the table has for it."""

    def __init__(self, outputs: Mapping[Slot, Ref]) -> None:
        """`outputs` are what the case returns or writes."""
        self._returned = {ref.storage for ref in outputs.values()}
        self._found: dict[int, tuple[Results, list[tuple[str, Choice]]]] = {}
        """By the `id` of a node, its exact results and the choices with their rules."""
        self.kinks = False
        """Whether a maximum or the like met a tie, where both one-sided slopes can differ from the gradient."""

    def __call__(self, node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
        results = evaluate(node, arguments)
        if node.semantics.selects and not self.kinks:
            self.kinks = _has_ties(leaves(arguments, (torch.Tensor, int, float)), node.semantics.pointwise)
        if node.semantics.undefined and node.drawn is None and any(ref and 0 not in ref.shape for ref in node.results):
            call = _call(node, arguments, results, any(r and r.storage in self._returned for r in node.results))
            if choices := list(_choices(call)):
                self._found[id(node)] = results, choices
        return results

    def runs(
        self, value: Ref, nodes: Sequence[Node], run: Callable[[Hook], torch.Tensor]
    ) -> Iterator[tuple[str, Choice]]:
        """For each rule that the nodes behind a value meet, its variants. `run` replays it."""
        groups: dict[tuple[str, bool], dict[int, list[Results]]] = defaultdict(lambda: defaultdict(list))
        partial, nans = set(), {}
        for node in nodes:
            for rule, choice in self._found.get(id(node), ((), ()))[1]:
                groups[rule, choice.bounded][id(node)] += choice.variants
                partial |= set() if choice.complete else {rule}
                if choice.nans and node is nodes[-1] and _is_all_of(value, node.results[0]):
                    nans[rule] = choice.nans
        for (rule, bounded), variants in groups.items():
            values = []
            for turn in range(max(map(len, variants.values()))):
                try:
                    values.append([run(self._varying(variants, turn))])
                except Diverged:
                    continue
            yield rule, Choice(values, bounded, rule not in partial, nans.get(rule))

    def _varying(self, variants: Mapping[int, list[Results]], turn: int) -> Hook:
        def hook(node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
            results = evaluate(node, arguments)
            if not (own := variants.get(id(node))):
                return results
            rows = list(zip(results, self._found[id(node)][0], own[turn % len(own)], strict=True))
            if any(now is not None and now.shape != exact.shape for now, exact, _ in rows):
                raise Diverged
            # An earlier choice may have changed the other elements.
            return [now if now is None else other.where(differs(other, exact), now) for now, exact, other in rows]

        return hook


def spreading_nan(node: Node, arguments: Arguments, evaluate: Evaluate) -> Results:
    """A hook that keeps each NaN through the pointwise steps of the backward pass, as multiplying by a mask does."""
    results = evaluate(node, arguments)
    if not (node.backward and node.semantics.pointwise and len(results) == 1 and inexact(results[0].dtype)):
        return results
    for operand in leaves(private.without_outs(node.op, arguments), torch.Tensor):
        results = [results[0].masked_fill(operand.isnan(), torch.nan)]
    return results


def _is_all_of(value: Ref, result: Ref | None) -> bool:
    return result is not None and value.storage == result.storage and math.prod(value.shape) == math.prod(result.shape)


def _call(node: Node, arguments: Arguments, results: Results, returned: bool) -> Call:
    operands = private.without_outs(node.op, arguments)
    pure = private.functional_form(node.op) if len(operands) < len(arguments) else None
    defaults = {each.name: each.default for each in private.parameters(node.op) if not each.is_out}
    dtypes = sorted((ref.dtype for ref in node.results if ref), key=lambda dtype: not inexact(dtype))

    def run(changes: Arguments) -> Results:
        if pure is None:
            return invoke(node, widened(node, arguments | changes))
        return invoke(replace(node, op=pure, written=()), widened(node, operands | changes))

    return Call(node.semantics, defaults | operands, results, dtypes[0], returned, run)


def _choices(call: Call) -> Iterator[tuple[str, Choice]]:
    for rule, find in call.semantics.undefined:
        try:
            yield from ((rule, choice) for choice in find(call) if choice.variants)
        except RuntimeError:
            # A finder reruns the operator only once it has met its cause, and the operator may refuse those values.
            yield from (
                (rule, choice) for choice in call.anything(call.each(lambda r: torch.ones_like(r, dtype=torch.bool)))
            )


def _has_ties(operands: list[torch.Tensor], elementwise: bool) -> bool:
    first = next(operand for operand in operands if isinstance(operand, torch.Tensor))
    if elementwise:
        # Two that meet are an ordinary kink, whose slopes disagree. Where three do, both slopes can be 0.
        return len(operands) > 2 and bool(((first == operands[1]) & (first == operands[2])).any())
    return not first.is_complex() and first.unique().numel() < first.numel()
