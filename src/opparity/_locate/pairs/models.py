"""Both models of a pair, run once, with what is known to correspond: inputs, outputs and the user's names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import Case
from opparity._cases.observation import as_tensor
from opparity._cases.tree import is_private
from opparity._cases.values import values_of
from opparity._checks import flags
from opparity._checks.budget import relative_error
from opparity._checks.reference import with_reference_state
from opparity._checks.subject import Subject, module_of
from opparity._core.errors import UsageError, summary, unknown
from opparity._core.text import abridged
from opparity._locate.pairs.aligning import Links
from opparity._locate.pairs.layouts import Layout
from opparity._locate.pairs.matching import Link, Matcher
from opparity._locate.pairs.side import Side
from opparity._locate.tracing import Traced, trace_of
from opparity._models.graph import Graph

_FAITHFUL = 1e-2


class Models:
    def __init__(self, subject: Subject, case: Case, names: Mapping[str, str] | None) -> None:
        self.notes = list(subject.binding.notes) if subject.binding else []
        self.known: Links = {}
        self.outputs: Links = {}
        theirs = _traced(subject, subject.reference, _for_reference(subject, case), "The reference")
        ours = None if subject.binding else _traced(subject, subject.function, case, "The subject")
        graphs = ours.trace.graph() if ours else _of_file(subject, case), theirs.trace.graph()
        self.matcher: Matcher | None = None
        """None if a model cannot be run in pieces."""
        self.complete, self.error, self.rounding = False, 0.0, 0.0
        """Whether the parts cover every result, the largest relative error of those, and the coarsest unit."""
        try:
            sides = [_side(graph, traced) for graph, traced in zip(graphs, (ours, theirs), strict=True)]
        except Exception as error:
            self.notes.append(f"only the whole was judged, because it cannot be run in pieces ({summary(error, 120)})")
            return
        self.matcher, self.rounding = Matcher(*sides), max(side.rounding for side in sides)
        for name, value in graphs[0].inputs.items():
            self.known[value] = Link(graphs[1].inputs[name], Layout.plain(case.arguments[name].shape))
        self._pair_outputs(sides[0], sides[1], ours, theirs)
        self._pair_names(subject, {} if names is None else names, self.matcher)

    def _pair_outputs(self, subject: Side, reference: Side, ours: Traced | None, theirs: Traced) -> None:
        """By path. Results in containers of another kind pair by order, if there are as many."""
        mine, other = ([path for path in side.graph.outputs if not is_private(path)] for side in (subject, reference))
        pairs = [(path, path) for path in mine if path in other]
        pairs = list(zip(mine, other, strict=True)) if len(mine) == len(other) > len(pairs) else pairs
        for own, path in pairs:
            got, expected = subject.graph.outputs[own], reference.graph.outputs[path]
            self.outputs[got] = Link(expected, Layout.plain(tuple(reference.values[expected].shape)))
            tensors = subject.values[got], reference.values[expected]
            self.error = max(
                self.error, relative_error(*tensors) if tensors[0].shape == tensors[1].shape else torch.inf
            )
        numbers = [_numbers(traced.outputs) for traced in (ours, theirs) if traced]
        self.complete = len(pairs) == len(other) > 0 and (ours is None or numbers[0] == numbers[1])
        if extra := [f"result{path}" for path in mine if path not in dict(pairs)]:
            self.notes.append(f"the reference has no {abridged(extra, 4)}, so that is not compared")

    def _pair_names(self, subject: Subject, names: Mapping[str, str], matcher: Matcher) -> None:
        if not isinstance(names, Mapping) or not all(isinstance(name, str) for pair in names.items() for name in pair):
            raise UsageError(f"names must map the reference's module paths to the subject's, not be {names!r:.80}.")
        for theirs, ours in names.items():
            expected = _results(matcher.reference, theirs, "module of the reference", subject.reference)
            for value, other in zip(
                _results(matcher.subject, ours, "module of the subject", subject.function), expected, strict=False
            ):
                ranked = matcher.ranked(value, matcher.subject.values[value], False, 2)
                if link := next((link for _, link in ranked if link.value == other), None):
                    self.known[value] = link
                else:
                    self.notes.append(f"names pairs {theirs} with {ours}, but their results differ in size")


def _results(side: Side, name: str, kind: str, function: Any) -> list[int]:
    """What each call of a module returns, or what the last of a file's nodes with that name makes."""
    graph, module = side.graph, module_of(function)
    calls = graph.returns or [*{node.place.module: node.makes[0] for node in graph.nodes if node.makes}.items()]
    known = [*dict(calls), *(dict(module.named_modules()) if module else ())]
    if name not in known:
        raise unknown(kind, name, known, "Names are paths as in named_modules(), or a file's nodes.")
    return [side.origin(value) for path, value in calls if path == name and side.origin(value) in side.computed]


def _numbers(outputs: Mapping[str, Any]) -> list[float]:
    """Those that are returned outside any tensor or object."""
    return [value for path, value in outputs.items() if isinstance(value, int | float) and "." not in path]


def _for_reference(subject: Subject, case: Case) -> Case:
    """With the weights taking the gradients that they take in the reference itself."""
    own = with_reference_state(subject, case)
    if case.backward is None or not subject.reference_state:
        return own
    asked = {f"self.{name}": spec.requires_grad for name, spec in subject.reference_state.items()}
    return own.map(lambda name, spec: replace(spec, requires_grad=asked.get(name, spec.requires_grad)))


def _traced(subject: Subject, function: Callable[..., Any], case: Case, role: str) -> Traced:
    try:
        with flags.in_force({}):
            return trace_of(subject, function, case, replayable=True)
    except Exception as error:
        raise UsageError(f"{role} does not run in eager on the CPU: {summary(error.__cause__ or error)}") from error


def _of_file(subject: Subject, case: Case) -> Graph:
    assert subject.binding is not None
    binding, names = subject.binding, list(case.arguments)
    graph = binding.file.graph()
    inputs = {names[position]: value for position, value in zip(binding.arguments, graph.inputs.values(), strict=True)}
    for (name, value), port in zip(inputs.items(), binding.file.inputs, strict=True):
        graph.sources[value] = values_of(case.arguments[name]).to(port.dtype)
    graph.inputs = inputs
    graph.outputs = {f"[{n}]": graph.outputs[f"[{position}]"] for n, position in enumerate(binding.results)}
    return graph


def _side(graph: Graph, traced: Traced | None) -> Side:
    side = Side(graph)
    if traced is None or any(node.seed is not None for node in graph.nodes):
        return side
    for path, value in graph.outputs.items():
        again, first = as_tensor(side.values[value]), as_tensor(traced.outputs[path])
        if again is None or first is None or again.shape != first.shape or relative_error(again, first) > _FAITHFUL:
            raise RuntimeError("its calls give another result when they are made again")
    return side
