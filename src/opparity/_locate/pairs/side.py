"""One of two models, with every value that it computes on the given inputs."""

import math
from functools import cached_property
from typing import Any

import torch

from opparity._aten.precision import unit
from opparity._cases.given import is_dense
from opparity._models.graph import Graph, Node, Values

Shape = tuple[int, ...]
_SHAPING = (
    "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as unsafe_view expand broadcast getitem slice"
)
_COPYING = "contiguous clone identity alias dropout to type type_as float cast convert"
_MOVES = frozenset(f"{_SHAPING} {_COPYING} transpose permute t movedim swapaxes".split())
"""These only rearrange a tensor, if they keep its dtype and its number of elements."""
_PICKS = frozenset(
    [
        "split",
        "chunk",
        "unbind",
        "narrow",
        "select",
        "getitem",
        "slice",
        "variadicsplit",
        "stridedslice",
        "split_with_sizes",
    ]
)
_FEWEST_INTEGERS = 9
"""Fewer are sizes."""


class Side:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.values = graph, graph.steady(graph.sources)
        for node in graph.nodes:
            self.values |= graph.step(node, self.values)
        self._origins: dict[int, int] = {}
        self._shapes: dict[int, dict[Shape, None]] = {}
        for node in graph.nodes:
            for value in node.makes:
                if is_dense(self.values.get(value)):
                    tensor = self.values[value]
                    moved = self._is_move(node, tensor)
                    self._origins[value] = origin = self.origin(node.reads[0]) if moved else value
                    self._shapes.setdefault(origin, {})[tuple(tensor.shape)] = None

    def _is_move(self, node: Node, made: torch.Tensor) -> bool:
        read = self.values.get(node.reads[0]) if node.reads else None
        same = is_dense(read) and (read.dtype, read.numel()) == (made.dtype, made.numel())  # type: ignore[union-attr]
        indexes = node.short_name == "getitem" and len(node.reads) > 1
        return same and node.short_name in _MOVES and node.seed is None and not (node.hidden or indexes)

    def origin(self, value: int) -> int:
        """The value of which this one is only another arrangement, or else itself."""
        return self._origins.get(value, value)

    def shapes(self, value: int) -> tuple[Shape, ...]:
        """Those in which the model arranges a value, its own first."""
        return tuple(self._shapes.get(value) or [tuple(self.values[value].shape)])

    @cached_property
    def computed(self) -> dict[int, Node]:
        """The values that may have a counterpart in another model, in order, with the nodes that make them."""
        needed = set(self.graph.behind(self.graph.outputs.values(), ())[0])
        made = ((value, node) for node in self.graph.nodes if node in needed for value in node.makes)
        return {value: node for value, node in made if self._origins.get(value) == value and self._tells(value)}

    def _tells(self, value: int) -> bool:
        return self.values[value].numel() >= (1 if self.is_real(value) else _FEWEST_INTEGERS)

    def tensor(self, value: int) -> torch.Tensor:
        """A steady value, or a source as it is before the run."""
        return self.values[value] if value in self.values else self.graph.sources[value]

    def is_real(self, value: int) -> bool:
        tensor = self.values.get(value, self.graph.sources.get(value))
        return isinstance(tensor, torch.Tensor) and (tensor.is_floating_point() or tensor.is_complex())

    def computes(self, node: Node) -> bool:
        """Whether it does more than rearrange or cut a tensor."""
        return node.short_name not in _PICKS and any(self.origin(value) == value for value in node.makes)

    @cached_property
    def rounding(self) -> float:
        """The unit of its coarsest activations."""
        dtypes = {self.values[value].dtype for value in self.computed if self.is_real(value)}
        return max((unit(dtype) for dtype in dtypes if dtype.itemsize > 1), default=0)

    def evaluated(self, wanted: list[int], given: Values) -> list[Any]:
        """The wanted values, worked out from the given ones and the sources."""
        made = self.graph.run(self.graph.behind(wanted, given)[0], given)
        return [made[value] for value in wanted]


def is_nested(one: Shape, other: Shape) -> bool:
    """Whether one shape comes from the other by splitting axes."""
    ends = [{math.prod(shape[: n + 1]) for n in range(len(shape))} | {1} for shape in (one, other)]
    return ends[0] <= ends[1] or ends[1] <= ends[0]
