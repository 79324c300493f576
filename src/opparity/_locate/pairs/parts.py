"""A part: the work that each model does between linked values. It is one subject with a reference."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from opparity._cases.case import Var, substitute
from opparity._checks.budget import relative_error
from opparity._locate.pairs.aligning import Links
from opparity._locate.pairs.layouts import Steps, applied, as_held
from opparity._locate.pairs.matching import Link, Matcher
from opparity._locate.pairs.weights import Sharing, Weights
from opparity._models.graph import Node, Values
from opparity._models.segment import Segment

HALF = frozenset({torch.float16, torch.bfloat16})


@dataclass(frozen=True)
class Call:
    """A part as two functions of the same tensors."""

    subject: Segment
    reference: Segment
    tensors: list[torch.Tensor]

    def widened(self) -> "Call":
        """With float32 in place of half precision."""
        tensors = [t.detach().float().requires_grad_(t.requires_grad) if t.dtype in HALF else t for t in self.tensors]
        return Call(_widened(self.subject), _widened(self.reference), tensors)


def _widened(segment: Segment) -> Segment:
    wide = copy.copy(segment)
    wide.nodes = []
    for node in segment.nodes:
        function, args, kwargs = substitute(node.call, torch.dtype, lambda d: torch.float32 if d in HALF else d)
        function = torch.Tensor.float if function in (torch.Tensor.half, torch.Tensor.bfloat16) else function
        wide.nodes.append(replace(node, call=(function, args, kwargs), autocast=None))
    return wide


class Part:
    def __init__(
        self, matcher: Matcher, weights: Weights, links: Links, ends: Mapping[int, Link], is_output: bool
    ) -> None:
        """`ends` are the subject's values that it makes. They are one value of the reference, or slices of one."""
        self.matcher, self._weights, self.ends, self.is_output = matcher, weights, dict(ends), is_output
        self.subject, self.reference = matcher.subject, matcher.reference
        self.value = next(iter(ends.values())).value
        self.ours, starts = self.subject.graph.behind(ends, links)
        self.fed = {value: links[value] for value in starts if value in links}
        self.own_sources = [value for value in starts if value not in links]
        given = {link.value for link in links.values()}
        cuts = {link.layout.cut for link in self.fed.values() if link.value == self.value}
        again = None in cuts or all(link.layout.cut in cuts for link in ends.values())
        self.theirs, starts = ([], [self.value]) if again else self.reference.graph.behind([self.value], given)
        self.their_inputs = [value for value in starts if value in given]
        self.their_sources = [value for value in starts if value not in given]
        self.key = tuple(ends), tuple(self.fed), tuple(self.their_inputs)

    @cached_property
    def shared(self) -> dict[int, list[Sharing]]:
        return self._weights.among(self.own_sources, self.their_sources)

    @cached_property
    def given(self) -> Values:
        """The reference's tensors, as the subject's values."""
        given = {v: self.matcher.in_place_of(self.subject.tensor(v), link) for v, link in self.fed.items()}
        for value, (sharing, *_) in self.shared.items():
            if sharing.differs:
                theirs = applied(sharing.steps, self.reference.graph.sources[sharing.theirs])
                given[value] = applied(as_held(theirs, self.subject.tensor(value)), theirs)
        return given

    @cached_property
    def got(self) -> torch.Tensor:
        """What the subject makes of the reference's inputs."""
        if all(tensor is self.subject.tensor(value) for value, tensor in self.given.items()) and all(
            self.subject.values.get(value) is not None for value in self.ends
        ):
            return joined([self.subject.values[value] for value in self.ends])
        return joined(self.subject.evaluated(list(self.ends), self.given))

    @cached_property
    def expected(self) -> torch.Tensor:
        return self.as_ends(self.reference.values[self.value])

    def as_ends(self, theirs: torch.Tensor) -> torch.Tensor:
        """The reference's value, arranged as the subject's."""
        return theirs if self.is_output else joined([link.layout.of(theirs) for link in self.ends.values()])

    @cached_property
    def error(self) -> float:
        return relative_error(self.got, self.expected) if self.got.shape == self.expected.shape else torch.inf

    @property
    def is_same(self) -> bool:
        return self.error == 0 and (self.got.dtype == self.expected.dtype or not self.is_output)

    @property
    def unshared_inputs(self) -> set[int]:
        """The reference's computed values that take a gradient, and that only one side starts from."""
        graph, ours = self.reference.graph, {link.value for link in self.fed.values()}
        return {value for value in ours ^ set(self.their_inputs) if value in graph.tracked and value in graph.makers}

    def call(self, gradients: bool) -> Call:
        """Both get the reference's inputs and weights. With `gradients`, those take one that do in the reference."""
        theirs, ours = self.reference.graph, self.subject.graph
        inputs = list(dict.fromkeys([*(link.value for link in self.fed.values()), *self.their_inputs]))
        kept = [value for value in self.own_sources if value not in self.shared or self.shared[value][0].into]
        values = [*inputs, *self.their_sources]
        names = [*("x" for _ in inputs), *(_short(theirs.weights.get(v, "constant")) for v in self.their_sources)]
        names += [f"own_{_short(ours.weights.get(value, 'constant'))}" for value in kept]
        partners = {sharing.theirs for sharings in self.shared.values() for sharing in sharings}
        tensors = [
            self.reference.tensor(value)
            .detach()
            .requires_grad_(gradients and value in theirs.tracked and (value in inputs or value in partners))
            for value in values
        ]
        variables = {value: Var(position) for position, value in enumerate(values)}
        own = {value: Var(len(values) + position) for position, value in enumerate(kept)}
        subject, reference = Segment("part", names), Segment("reference", names)
        given = own | dict(self._prelude(subject, variables, own, gradients))
        results = subject.include(ours, self.ours, given)
        subject.returns = _joining(subject, [results[value] for value in self.ends])
        whole = reference.include(
            theirs, self.theirs, {v: variables[v] for v in (*self.their_inputs, *self.their_sources)}
        )
        shape = tuple(self.reference.values[self.value].shape)
        pieces = [[] if self.is_output else link.layout.steps(shape) for link in self.ends.values()]
        reference.returns = _joining(reference, [_adding(reference, steps, whole[self.value]) for steps in pieces])
        if not self.is_output and self.got.dtype != self.expected.dtype:
            wider = self.got.dtype.itemsize > self.expected.dtype.itemsize
            side, dtype = (subject, self.expected.dtype) if wider else (reference, self.got.dtype)
            side.returns = side.add(torch.Tensor.to, side.returns, dtype)
        return Call(subject, reference, [*tensors, *(ours.sources[value] for value in kept)])

    def _prelude(
        self, segment: Segment, variables: Mapping[int, Var], own: Mapping[int, Var], gradients: bool
    ) -> Iterator[tuple[int, Var]]:
        """Makes the subject's inputs and weights from the reference's."""
        for value, link in self.fed.items():
            theirs = self.reference.tensor(link.value)
            steps = link.layout.steps(tuple(theirs.shape))
            yield (
                value,
                _adding(
                    segment, steps + as_held(applied(steps, theirs), self.subject.tensor(value)), variables[link.value]
                ),
            )
        for value, sharings in self.shared.items():
            made = own.get(value)
            for sharing in sharings:
                piece = applied(sharing.steps, self.reference.graph.sources[sharing.theirs])
                steps = as_held(piece, self.subject.tensor(value))
                steps = [step for step in steps if step[0] is torch.Tensor.to] if sharing.into else steps
                var = _adding(segment, sharing.steps + steps, variables[sharing.theirs])
                made = segment.add(torch.Tensor.index_copy, made, *sharing.into, var) if sharing.into else var
            assert made is not None
            frozen = gradients and value not in self.subject.graph.tracked
            yield value, segment.add(torch.Tensor.detach, made) if frozen else made


def parts_of(matcher: Matcher, weights: Weights, links: Links, outputs: Links) -> list[Part]:
    """In the subject's order. The slices of one value make one part."""
    graph, groups = matcher.subject.graph, dict[object, Links]()
    for value, link in links.items():
        if value in graph.makers:
            key = (link.value, graph.makers[value].name, graph.makers[value].place) if link.layout.cut else value
            groups.setdefault(key, {})[value] = link
    parts = [Part(matcher, weights, links, ends, False) for ends in groups.values()]
    parts += [Part(matcher, weights, links, {value: link}, True) for value, link in outputs.items()]
    return sorted(parts, key=lambda part: graph.makers[next(iter(part.ends))].index)


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])


def operators(nodes: Sequence[Node], most: int = 4) -> str:
    names = list(dict.fromkeys(node.name for node in nodes))
    return " + ".join(names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"])


def _joining(segment: Segment, variables: Sequence[Var]) -> Var:
    if len(variables) == 1:
        return variables[0]
    return segment.add(torch.cat, [segment.add(torch.Tensor.flatten, var) for var in variables])


def _adding(segment: Segment, steps: Steps, var: Var) -> Var:
    for method, arguments in steps:
        var = segment.add(method, var, *arguments)
    return var


def _short(name: str) -> str:
    return name.rpartition(".")[2]
