"""Functions that opparity builds, which write their own source for a repro."""

import inspect
import itertools
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity._cases.case import Var, substitute
from opparity._models.graph import Graph, Node, Place

_TAKEN = re.compile(r"t\d+|torch|load|float|slice|complex")


@dataclass(eq=False)
class Standalone:
    """The function that `factory(*arguments)` returns. A repro holds the factory, so that must import what it uses."""

    factory: Callable[..., Callable[..., Any]]
    arguments: tuple[Any, ...]

    def __post_init__(self) -> None:
        self._function = self.factory(*self.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class Segment:
    """Some nodes as a function of tensors. It is built up step by step."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        """Its arguments are the values 0, 1, 2 and so on."""
        self.__name__, self.parameters = name, list[str]()
        for wanted in parameters:
            word = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")[-40:]
            word = word if word.isidentifier() and not (keyword.iskeyword(word) or _TAKEN.fullmatch(word)) else "x"
            names = (f"{word}{number if number > 1 else ''}" for number in itertools.count(1))
            self.parameters.append(next(each for each in names if each not in self.parameters))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature([inspect.Parameter(each, kind) for each in self.parameters])
        self.nodes: list[Node] = []
        self.returns: Any = ()
        """Nested values, with a `Var` for each tensor."""
        self._numbers = itertools.count(len(parameters))

    def add(self, function: Callable[..., Any], *args: Any) -> Var:
        result = next(self._numbers)
        self.nodes.append(Node(len(self.nodes), function.__name__, (function, args, {}), {result: ""}, Place("", "")))
        return Var(result)

    def include(self, graph: Graph, nodes: Sequence[Node], given: Mapping[int, Var]) -> dict[int, Var]:
        """Adds a graph's nodes, and returns the variables of its values. The given ones are never written to."""
        variables = {v: self.add(torch.clone, var) if v in graph.unsteady else var for v, var in given.items()}
        for node in nodes:
            copies = {v: self.add(torch.clone, variables[v]) for v in set(node.rewritten.values()) - graph.unsteady}
            operands = variables | copies
            call = substitute(node.call, Var, lambda var, operands=operands: operands[var.index])  # type: ignore[misc]
            variables |= {new: operands[old] for new, old in node.rewritten.items()}
            variables |= {value: Var(next(self._numbers)) for value in node.results}
            results = {variables[value].index: path for value, path in node.results.items()}
            self.nodes.append(replace(node, index=len(self.nodes), call=call, results=results, rewritten={}))
        return variables

    def __call__(self, *tensors: torch.Tensor) -> Any:
        values = dict(enumerate(tensors))
        last = {value: node for node in self.nodes for value in node.reads}
        kept: set[int] = set()
        substitute(self.returns, Var, lambda var: kept.add(var.index))
        for node in self.nodes:
            values |= node.run(values)
            for value in node.reads:
                if last[value] is node and value not in kept:
                    del values[value]
        return substitute(self.returns, Var, lambda var: values[var.index])

    def source(self, name: str, write: Callable[[Any], str], call: Callable[..., str]) -> str:
        """`write` gives the source of a constant or a function, and `call` that of a call from its parts."""
        names = dict(enumerate(self.parameters))

        def leaf(value: Any) -> str:
            return names[value.index] if isinstance(value, Var) else write(value)

        lines = []
        for number, node in enumerate(self.nodes, 1):
            function = write(node.call[0])
            method = function.startswith("torch.Tensor.") and isinstance(node.call[1][0], Var)
            text = call(function.removeprefix("torch.Tensor") if method else function, *node.call[1:], leaf)
            regions = ["torch.no_grad()"] if node.hidden else []
            regions += [f"torch.autocast('cpu', {node.autocast})"] if node.autocast else []
            lines += [] if node.seed is None else [f"torch.manual_seed({node.seed})"]
            text = f"t{number} = {text}" if node.results else text
            lines += [f"with {', '.join(regions)}:", f"    {text}"] if regions else [text]
            names |= {value: f"t{number}{path}" for value, path in node.results.items()}
        lines.append(f"return {call('', (self.returns,), {}, leaf)[1:-1]}")
        return "\n    ".join([f"def {name}({', '.join(self.parameters)}):", *lines])
