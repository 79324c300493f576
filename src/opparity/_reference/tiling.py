"""The rounding that tiled attention adds to a gradient, where the reference ran attention unfused.

A tiled backward pass takes sum(P * dP) from dO . O. The rounding of dP then does not cancel, as it does when both terms
come from one dP.
"""

from typing import Any

import torch

from opparity._cases.case import leaves
from opparity._reference.tape import Node


class Tiling:
    def __init__(self) -> None:
        self._attends = False
        self._product: tuple[int, list[torch.Tensor]] | None = None
        """The storage and the factors of the latest matrix product, once there has been unfused attention."""

    def terms(self, node: Node, arguments: dict[str, Any]) -> torch.Tensor | None:
        """Sees every operator in turn. For the softmax's gradient, gives the size of the terms that round."""
        name = node.semantics.name
        self._attends |= name == "_safe_softmax"
        if self._attends and name in ("bmm", "mm") and node.results[0]:
            self._product = node.results[0].storage, leaves(arguments, torch.Tensor)[:2]
        if name != "_softmax_backward_data" or not self._product:
            return None
        storage, (left, right) = self._product
        weights = arguments["output"]
        if storage != node.arguments["grad_output"].storage:
            return None
        size = (left.square() @ right.square() * left.size(-1)).sqrt().nan_to_num(0, 0, 0)
        return size.view_as(weights) * weights if size.numel() == weights.numel() else None
