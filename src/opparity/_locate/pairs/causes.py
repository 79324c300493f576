"""Says where in each model a failing part is, and what differs if one simple change accounts for it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from opparity._cases.case import Var, leaves, substitute
from opparity._checks.budget import relative_error
from opparity._core.text import percent
from opparity._locate.pairs.parts import Part, joined
from opparity._locate.pairs.side import Side
from opparity._locate.places import common_module
from opparity._models.graph import Node, Place, Values

_CLOSER = 8
"""A change explains a difference if it leaves it this many times smaller."""
_MOST_NODES = 40
_EPSILONS = (1e-12, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "the exact GELU": F.gelu,
    "GELU's tanh approximation": lambda x: F.gelu(x, approximate="tanh"),
    "GELU's sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": F.relu,
    "leaky ReLU": F.leaky_relu,
    "ReLU6": F.relu6,
    "SiLU": F.silu,
    "ELU": F.elu,
    "tanh": torch.tanh,
    "a sigmoid": torch.sigmoid,
}


class Explanation(NamedTuple):
    text: str
    node: Node | None = None
    """The reference's, if one alone is concerned."""
    of_weights: bool = False


class _Change(NamedTuple):
    explanation: Explanation
    nodes: Sequence[Node]
    sources: Values


class Blame:
    """Knows all the parts, since work that several of them share, such as making a mask, is none of theirs."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._uses = Counter(node for part in parts for node in (*part.ours, *part.theirs))

    def ours(self, part: Part) -> list[Node]:
        return self._essential(part.subject, part.ours, [*part.fed, *part.own_sources]) or part.ours

    def theirs(self, part: Part) -> list[Node]:
        return self._essential(part.reference, part.theirs, [*part.their_inputs, *part.their_sources])

    def _essential(self, side: Side, nodes: Sequence[Node], starts: Sequence[int]) -> list[Node]:
        """Those that compute on activations or weights, and for this part alone, as far as there are any."""
        reached = {
            v
            for v in starts
            if side.is_real(v)
            and (v in side.graph.makers or v in side.graph.weights or v in side.graph.inputs.values())
        }
        for node in nodes:
            reached.update(node.makes if not reached.isdisjoint(node.reads) else ())
        chosen = [node for node in nodes if side.computes(node)]
        for wanted in (lambda node: not reached.isdisjoint(node.makes), lambda node: self._uses[node] == 1):
            chosen = list(filter(wanted, chosen)) or chosen
        return chosen

    def in_subject(self, part: Part) -> Place:
        """A file's nodes have no module in common, so there it is the last one."""
        nodes = [node for node in self.ours(part) if node.place.source] or part.ours
        modules = [node.place.module for node in nodes]
        return Place(common_module(modules) if part.subject.graph.returns else modules[-1], nodes[-1].place.source)

    def in_reference(self, part: Part, explanation: Explanation | None = None) -> Place:
        if explanation and explanation.node:
            return explanation.node.place
        nodes = self.theirs(part) or [node for node in part.theirs if node.place.source] or self._around(part)
        if not nodes:
            return Place("", "")
        return Place(common_module([node.place.module for node in nodes]), nodes[-1].place.source)

    def _around(self, part: Part) -> list[Node]:
        """For a step that only the subject has, the reference's counterparts of the rest of the subject's module."""
        module, makers = self.in_subject(part).module, part.reference.graph.makers
        value = part.reference.origin(part.value)
        own = [makers[value]] if value in makers else []
        if not part.subject.graph.returns:
            return own
        inside = (p for p in self._parts if f"{self.in_subject(p).module}.".startswith(f"{module}.") or not module)
        return [node for other in inside for node in self.theirs(other)] or own


def explained(part: Part) -> Explanation | None:
    if part.got.shape != part.expected.shape or not (part.got.is_floating_point() and part.error < torch.inf):
        return None
    enough = max(part.error / _CLOSER, min(2 * part.subject.rounding, part.error / 2))
    if found := _activations(part, enough):
        return found
    given = {value: part.reference.values[value] for value in part.their_inputs}

    def changed_reference(change: _Change) -> torch.Tensor:
        return part.as_ends(part.reference.graph.run(change.nodes, given | change.sources)[part.value])

    def changed_subject(change: _Change) -> torch.Tensor:
        return joined(list(map(part.subject.graph.run(change.nodes, part.given).__getitem__, part.ends)))

    errors = [(_error(changed_reference, change, part.got), change) for change in _of_the_reference(part)]
    errors += [(_error(changed_subject, change, part.expected), change) for change in _of_the_subject(part)]
    error, change = min(errors, key=lambda pair: pair[0], default=(torch.inf, None))
    if change and error <= enough:
        return change.explanation
    factor = _factor(part.got, part.expected)
    if relative_error(part.got, factor * part.expected.double()) <= enough:
        return Explanation(f"a scale: its result is {factor:.4g} times the reference's")
    return None


def _error(run: Callable[[_Change], torch.Tensor], change: _Change, wanted: torch.Tensor) -> float:
    try:
        return relative_error(result, wanted) if (result := run(change)).shape == wanted.shape else torch.inf
    except Exception:
        # The changed call may not be valid.
        return torch.inf


def _factor(got: torch.Tensor, expected: torch.Tensor) -> float:
    got, expected = got.double().flatten(), expected.double().flatten()
    return (got @ expected / (expected @ expected)).nan_to_num(1).item()


def _activations(part: Part, enough: float) -> Explanation | None:
    inputs = [value for value in part.their_inputs if part.reference.is_real(value)]
    if len(inputs) != 1 or part.reference.values[inputs[0]].numel() != part.reference.values[part.value].numel():
        return None
    x = part.as_ends(part.reference.values[inputs[0]].reshape(part.reference.values[part.value].shape)).double()
    results = {name: function(x) for name, function in _ACTIVATIONS.items()}
    (near, ours), (also, theirs) = (
        min((relative_error(side, result), name) for name, result in results.items())
        for side in (part.got, part.expected)
    )
    fits = max(near, also) <= enough and ours != theirs
    return Explanation(f"it computes {ours} where the reference computes {theirs}") if fits else None


def _numbers(side: Side, nodes: Sequence[Node]) -> list[float]:
    """The Python floats of these calls, and a file's scalar constants."""
    scalars = (side.graph.sources.get(value) for node in nodes for value in node.reads)
    held = [t.item() for t in scalars if isinstance(t, torch.Tensor) and t.numel() == 1 and t.is_floating_point()]
    return list(dict.fromkeys([*leaves([node.call[1:] for node in nodes], float), *held]))


def _with_numbers(nodes: Sequence[Node], others: Sequence[float]) -> Iterator[tuple[Node, float, float, list[Node]]]:
    """Each float of these calls replaced with each of the others: its node, both numbers, and all the nodes then."""
    for node in nodes if len(nodes) <= _MOST_NODES else ():
        for old in dict.fromkeys(leaves(node.call[1:], float)):
            usual = _EPSILONS if 0 < old <= _EPSILONS[-1] else ()
            for new in dict.fromkeys([*others, *(1 / number for number in others if number > 1), *usual]):
                if new != old:
                    args, kwargs = substitute(node.call[1:], float, lambda n, old=old, new=new: new if n == old else n)  # type: ignore[misc]
                    yield node, old, new, _swapped(nodes, node, replace(node, call=(node.call[0], args, kwargs)))


def _swapped(nodes: Sequence[Node], old: Node, new: Node) -> list[Node]:
    return [new if node is old else node for node in nodes]


def _about_numbers(ours: float, theirs: float, node: Node) -> str:
    kind = "an epsilon of " if max(ours, theirs) <= _EPSILONS[-1] or "norm" in node.short_name else "a scale of "
    kind = (
        kind
        if kind.startswith("an") or node.short_name in ("mul", "div", "truediv") or "attention" in node.name
        else ""
    )
    return f"it has {kind}{ours:.4g} where the reference has {theirs:.4g}"


def _of_the_subject(part: Part) -> Iterator[_Change]:
    for node, old, new, nodes in _with_numbers(part.ours, _numbers(part.reference, part.theirs)):
        yield _Change(Explanation(_about_numbers(old, new, node)), nodes, {})


def _of_the_reference(part: Part) -> Iterator[_Change]:
    theirs, ours = part.reference.graph, part.subject.graph
    for node, old, new, nodes in _with_numbers(part.theirs, _numbers(part.subject, part.ours)):
        yield _Change(Explanation(_about_numbers(new, old, node), node), nodes, {})
    if len(part.theirs) > _MOST_NODES:
        return
    for node in filter(part.reference.computes, part.theirs):
        for value in node.reads if len(node.results) == 1 else ():
            call: Any = torch.clone, (Var(value),), {}
            skipped = replace(node, call=call, results=dict.fromkeys(node.makes, ""), rewritten={})
            if part.reference.is_real(value) and value not in theirs.weights:
                text = f"it leaves out the reference's {node.name}"
                yield _Change(Explanation(text, node), _swapped(part.theirs, node, skipped), {})
    paired = {sharing.theirs for sharings in part.shared.values() for sharing in sharings}
    lone = [value for value in part.own_sources if value in ours.weights and value not in part.shared]
    for value in (value for value in part.their_sources if value in theirs.weights and part.reference.is_real(value)):
        name, weight = theirs.weights[value], theirs.sources[value]
        reader = next(node for node in part.theirs if value in node.reads)
        for sharing in (s for sharings in part.shared.values() for s in sharings if s.theirs == value):
            block = weight.clone()
            # The subject has one square block of a fused weight.
            if (
                sharing.steps
                and sharing.steps[0][0] is torch.Tensor.narrow
                and (own := block.narrow(*sharing.steps[0][1])).shape == own.shape[-1:] * 2
            ):
                own.copy_(own.t().clone())
                yield _Change(
                    Explanation(f"it uses its share of the reference's {name} transposed", reader, True),
                    part.theirs,
                    {value: block},
                )
        for axes in itertools.combinations(range(weight.ndim), 2):
            if weight.shape[axes[0]] == weight.shape[axes[1]] > 1:
                text = f"it uses the reference's {name} transposed"
                yield _Change(Explanation(text, reader, True), part.theirs, {value: weight.transpose(*axes)})
        if weight.ndim == 1 and value not in paired:
            text = f"it lacks the reference's {name}"
            yield _Change(Explanation(text, reader, True), part.theirs, {value: torch.zeros_like(weight)})
        for mine in lone if value not in paired else ():
            other = ours.sources[mine]
            for twin in (
                t.to(weight.dtype) for t in (other, other.t() if other.ndim == 2 else other) if t.shape == weight.shape
            ):
                factor = _factor(twin, weight)
                scaled = relative_error(twin, factor * weight.double()) < 1e-2 * abs(factor - 1)
                how = f"is {factor:.4g} times" if scaled else f"is {percent(relative_error(twin, weight))} off"
                text = f"its weight {ours.weights[mine]} {how} the reference's {name}"
                yield _Change(Explanation(text, reader, True), part.theirs, {value: twin})
