"""Where infinities and NaNs first appear in the reference, forward and backward."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opparity._cases.given import is_dense

_KINDS = {"an infinity": torch.isinf, "a NaN": torch.isnan}


class NonFinite:
    def __init__(self) -> None:
        self._first: dict[tuple[str, str], str] = {}
        self._made: set[str] = set()
        self._hooked: set[Any] = set()
        self.spoiled: str | None = None
        """Why comparing the model's results would say little, if so."""

    def notes(self) -> list[str]:
        return [
            f"in the reference's {direction} pass, {kind} first appears {where}"
            for (direction, kind), where in self._first.items()
        ]

    def given(self, name: str, tensor: torch.Tensor) -> None:
        for kind in kinds_in([tensor]):
            self._first.setdefault(("forward", kind), f"in the given tensor {name}")

    def made(self, where: str, held: set[str], numbers: Sequence[float], results: Sequence[torch.Tensor]) -> None:
        """`held` is what the operands held. What the call spells out, as a mask does, is meant."""
        held = held | kinds_in([torch.tensor(numbers, dtype=torch.float64, device="cpu")])
        for kind in sorted(kinds_in(results) - held):
            self._first.setdefault(("forward", kind), where)
            self._made.add(kind)
        if "a NaN" in self._made and any(r.numel() > 1 and r.isnan().all() for r in results if kinds_in([r])):
            self.spoiled = self.spoiled or f"in the reference, every element is NaN {where}"
        pending = [result.grad_fn for result in results]
        while pending:
            if (node := pending.pop()) is not None and node not in self._hooked:
                self._hooked.add(node)
                if node.next_functions:
                    node.register_hook(functools.partial(self._passed, where))
                    pending += [earlier for earlier, _ in node.next_functions]

    def returned(self, results: Mapping[str, Any]) -> None:
        """A result is spoiled by any non-finite value that the model made itself, or if little else is in it."""
        for name, value in results.items():
            kinds = kinds_in([value])
            if made := sorted(kinds & self._made):
                self.spoiled = f"in the reference, {name} holds {made[-1]} that the model made itself"
            elif kinds and (2 * value.isnan().sum() >= value.numel() or not value.isfinite().any()):
                self.spoiled = f"in the reference, most of {name} is not finite"

    def _passed(self, where: str, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        for kind in sorted(kinds_in(outgoing) - kinds_in(incoming)):
            self._first.setdefault(("backward", kind), where)
            self._made.add(kind)


def kinds_in(tensors: Sequence[Any]) -> set[str]:
    inexact = [t.detach() for t in tensors if is_dense(t) and (t.is_complex() or t.is_floating_point())]
    # A sum is finite only if every term is, and needs no mask as large as the tensor.
    suspects = [tensor for tensor in inexact if tensor.itemsize > 1 and not tensor.sum().isfinite()]
    return {kind for kind, test in _KINDS.items() if any(test(tensor).any() for tensor in suspects)}
