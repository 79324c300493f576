"""Calls on numbered values, any part of which can be run on other inputs."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opparity._cases import tree
from opparity._cases.case import Var, leaves, substitute

Values = dict[int, Any]
"""By their number. Most are tensors, and a file may also pass sizes and lists between its nodes."""


class Place(NamedTuple):
    module: str
    """As in `named_modules()`, where the model itself is the empty string. In a file, the node's name."""
    source: str

    def __str__(self) -> str:
        return f"{self.module or 'the model itself'} ({self.source})"


@dataclass(eq=False)
class Node:
    """Each `Var` is a value. A tensor that is written to becomes a new value."""

    index: int
    name: str
    call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
    results: dict[int, str]
    """The values that it returns, each with its path in what is returned, such as `[0]`."""
    place: Place
    rewritten: dict[int, int] = field(default_factory=dict)
    """The value that each tensor has after a write, with the one that it had before."""
    seed: int | None = None
    """Set if it draws random numbers. The n-th such call of any model gets the seed n."""
    autocast: torch.dtype | None = None
    """The dtype of the autocast region that the call is in."""
    hidden: bool = False
    """Whether the model makes the call under `no_grad`."""

    @cached_property
    def reads(self) -> list[int]:
        return list(dict.fromkeys(var.index for var in leaves(self.call[1:], Var)))

    @property
    def makes(self) -> list[int]:
        return [*self.results, *self.rewritten]

    @property
    def short_name(self) -> str:
        """Such as `gelu` for `nn.functional.gelu`, `aten.gelu.default` and ONNX's `Gelu`."""
        parts = self.name.removeprefix("ops.").split(".")
        return parts[1 if parts[0] == "aten" else -1].lower().strip("_")

    def run(self, values: Mapping[int, Any], copied: Container[int] = ()) -> Values:
        """What it makes. It writes to copies of the values that are `copied`."""
        own = {old: values[old].clone() for old in self.rewritten.values() if old in copied}
        function, args, kwargs = substitute(self.call, Var, lambda var: own.get(var.index, values[var.index]))
        with contextlib.ExitStack() as stack:
            if self.autocast or torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cpu", self.autocast, enabled=self.autocast is not None))
            if self.hidden:
                stack.enter_context(torch.no_grad())
            if self.seed is not None:
                torch.default_generator.manual_seed(self.seed)
            returned = function(*args, **kwargs)
        made = {new: own.get(old, values[old]) for new, old in self.rewritten.items()}
        return made | {value: tree.follow(returned, path) for value, path in self.results.items()}


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    sources: Values
    """The values that no node makes: inputs, weights and constants."""
    inputs: dict[str, int]
    """By the name of the case's argument."""
    outputs: dict[str, int]
    """By their path in the result."""
    weights: dict[int, str]
    """The names of the parameters and buffers."""
    memory: Mapping[int, int] = field(default_factory=dict)
    """Values with the same number share memory."""
    tracked: Container[int] = ()
    """The values that take a gradient."""
    returns: list[tuple[str, int]] = field(default_factory=list)
    """Each call of a module as it ends, with the first tensor that it returns."""

    def __post_init__(self) -> None:
        """Gives each output a node of its own, so that it is a value that nothing else reads or writes."""
        number = 1 + max([*self.sources, *(value for node in self.nodes for value in node.makes)], default=0)
        for offset, (path, value) in enumerate(self.outputs.items()):
            call: Any = torch.Tensor.contiguous, (Var(value),), {}
            self.nodes.append(Node(len(self.nodes), "Tensor.contiguous", call, {number + offset: ""}, Place("", "")))
            self.outputs[path] = number + offset

    @cached_property
    def makers(self) -> dict[int, Node]:
        return {value: node for node in self.nodes for value in node.makes}

    @cached_property
    def _shared_writes(self) -> dict[int, list[Node]]:
        """By memory, the nodes that write to it, if the model reads any of those writes through another view."""
        last_read = {value: node.index for node in self.nodes for value in node.reads}
        members: dict[int, list[int]] = {}
        for value, memory in self.memory.items():
            members.setdefault(memory, []).append(value)
        writers: dict[int, list[Node]] = {}
        for node in self.nodes:
            for old in node.rewritten.values():
                writers.setdefault(self.memory.get(old, -1 - old), []).append(node)

        def straddles(value: int, write: Node) -> bool:
            made = self.makers[value].index if value in self.makers else -1
            return made < write.index < last_read.get(value, -1)

        return {
            memory: nodes
            for memory, nodes in writers.items()
            if any(straddles(value, node) for value in members.get(memory, ()) for node in nodes)
        }

    @cached_property
    def unsteady(self) -> set[int]:
        """The values in such memory. They change after they are made, so they are worked out anew for each use."""
        return {value for value, memory in self.memory.items() if memory in self._shared_writes}

    def needs(self, node: Node) -> list[int]:
        """What it reads, and what the earlier writes to that memory made."""
        memories = (self.memory[value] for value in node.reads if value in self.unsteady)
        writes = (write for memory in memories for write in self._shared_writes[memory] if write.index < node.index)
        return [*node.reads, *(value for write in writes for value in write.makes)]

    def behind(self, wanted: Iterable[int], given: Container[int]) -> tuple[list[Node], list[int]]:
        """The nodes that make the wanted values, in order, and the given values and sources that those start from."""
        nodes: set[Node] = set()
        starts = dict.fromkeys(value for value in wanted if value not in self.makers)
        pending = [self.makers[value] for value in wanted if value in self.makers]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                for value in self.needs(node):
                    if value in self.sources or (value in given and value not in self.unsteady):
                        starts[value] = None
                    else:
                        pending.append(self.makers[value])
        return sorted(nodes, key=lambda node: node.index), list(starts)

    def run(self, nodes: Iterable[Node], given: Mapping[int, Any]) -> Values:
        """All that these nodes make. Neither the given values nor the sources are changed."""
        live: Values = {}
        for node in nodes:
            for value in node.reads:
                if value not in live:
                    live[value] = given[value] if value in given and value not in self.unsteady else self._source(value)
            live |= node.run(live, set(node.rewritten.values()) - self.unsteady)
        return live

    def _source(self, value: int) -> Any:
        return self.sources[value].clone() if value in self.unsteady else self.sources[value]

    def step(self, node: Node, known: Mapping[int, Any]) -> Values:
        """What one node makes, when all the steady values before it are known."""
        if self.unsteady.issuperset(node.makes):
            return {}
        made = self.run(self.behind(node.makes, known)[0] if self.unsteady else [node], known)
        return {value: made[value] for value in node.makes if value not in self.unsteady}

    def steady(self, values: Values) -> Values:
        return {value: tensor for value, tensor in values.items() if value not in self.unsteady}

    def following(self, value: int) -> Iterator[Node]:
        """The nodes that depend on a value."""
        reached = {value}
        for node in self.nodes[self.makers[value].index + 1 if value in self.makers else 0 :]:
            if not reached.isdisjoint(self.needs(node)):
                reached.update(node.makes)
                yield node
