"""The precision of an unfused attention's scores. Eager widens half precision, and the manual's formula does not."""

import torch

from opparity._aten.precision import accumulator, inexact
from opparity._cases.case import leaves
from opparity._reference.tape import Node, Ref

_ON_THE_WAY = ("mul", "add", "bmm", "mm")


class Scores:
    def __init__(self) -> None:
        self._widened: dict[int, torch.dtype] = {}
        """By storage, the half-precision dtype that its values started in."""

    def dtype(self, node: Node) -> torch.dtype | None:
        """Sees every operator in turn. For an attention's softmax, gives the dtype that it was widened from."""
        meaning, operands = node.semantics, leaves(node.arguments, Ref)
        found = next((self._widened[ref.storage] for ref in operands if ref.storage in self._widened), None)
        if meaning.name == "_safe_softmax":
            return found
        if meaning.cast and operands and inexact(source := operands[-1].dtype) and accumulator(source) != source:
            found = source
        if found and (meaning.cast or meaning.exact or meaning.name in _ON_THE_WAY):
            self._widened |= {ref.storage: found for ref in node.results if ref}
        return None
