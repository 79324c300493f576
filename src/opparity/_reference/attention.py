"""The rounding that a fused attention may add, where the reference ran attention unfused."""

from typing import Any

import torch

from opparity._aten.precision import accumulator, inexact
from opparity._cases.case import leaves
from opparity._reference.tape import Node, Ref

_ON_THE_WAY = ("mul", "add", "bmm", "mm")


class Scores:
    """The precision of the scores and their weights. Eager widens half precision, and the manual's formula does not."""

    def __init__(self) -> None:
        self._widened: dict[int, torch.dtype] = {}
        """By storage, the half-precision dtype that its values started in."""
        self.latest: torch.dtype | None = None
        """That of the latest attention."""

    def dtype(self, node: Node) -> torch.dtype | None:
        """Sees every operator in turn. For an attention's softmax, gives the dtype that it was widened from."""
        meaning, operands = node.semantics, leaves(node.arguments, Ref)
        found = next((self._widened[ref.storage] for ref in operands if ref.storage in self._widened), None)
        if meaning.attends:
            self.latest = found
            return found
        if meaning.cast and operands and inexact(source := operands[-1].dtype) and accumulator(source) != source:
            found = source
        if found and (meaning.cast or meaning.exact or meaning.name in _ON_THE_WAY):
            self._widened |= {ref.storage: found for ref in node.results if ref}
        return None


class Tiling:
    """A tiled backward pass takes sum(P * dP) from dO . O, so the rounding of dP no longer cancels."""

    def __init__(self) -> None:
        self._attends = False
        self._product: tuple[int, list[torch.Tensor]] | None = None
        """The storage and the factors of the latest matrix product, once there has been unfused attention."""

    def error(self, node: Node, arguments: dict[str, Any], adding: float, output: float) -> torch.Tensor | None:
        """Sees every operator in turn. For the softmax's gradient, gives the error of each element.

        `adding` is the unit in which the products are summed, and `output` the one that O was stored in.
        """
        name = node.semantics.name
        self._attends |= node.semantics.attends
        if self._attends and name in ("bmm", "mm") and node.results[0]:
            self._product = node.results[0].storage, leaves(arguments, torch.Tensor)[:2]
        if name != "_softmax_backward_data" or not self._product:
            return None
        storage, (left, right) = self._product
        weights = arguments["output"]
        if storage != node.arguments["grad_output"].storage:
            return None
        size = (left.square() @ right.square() * (left.size(-1) * adding**2 + output**2)).sqrt().nan_to_num(0, 0, 0)
        return size.view_as(weights) * weights if size.numel() == weights.numel() else None
