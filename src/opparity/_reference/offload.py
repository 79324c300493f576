"""Runs the products and convolutions of a replay on another device, once they have agreed with the CPU there."""

import torch

from opparity._aten.precision import inexact, rms
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import substitute
from opparity._reference.invoking import invoke
from opparity._reference.tape import Node, Tape

_AGREEMENT = 1e-11
"""Relative to the result's RMS. A kernel that computes in float32 inside is far from it."""


def offer(tape: Tape, device: str) -> None:
    """Only these operators do enough work for each element to pay for the copies."""
    for node in tape.nodes:
        node.device = device if node.semantics.kind else None


def computed(node: Node, arguments: Arguments) -> Results:
    """The first call is made on the CPU too, so a fault that the device has in float64 cannot reach the oracle."""
    there = _on_device(node, arguments) if node.device else None
    if there is not None and node.agrees_with_cpu:
        return there
    here = invoke(node, arguments)
    node.agrees_with_cpu = there is not None and all(map(_agree, there, here))
    node.device = node.device if node.agrees_with_cpu else None
    return here


def _on_device(node: Node, arguments: Arguments) -> Results | None:
    """None if the device lacks the operator, or has no room for it."""
    try:
        results = invoke(node, substitute(arguments, torch.Tensor, lambda tensor: tensor.to(node.device)))
        return [None if result is None else result.cpu() for result in results]
    except (RuntimeError, TypeError):
        return None


def _agree(there: torch.Tensor | None, here: torch.Tensor | None) -> bool:
    if there is None or here is None:
        return there is here
    if there.shape != here.shape or there.dtype != here.dtype:
        return False
    allowed = _AGREEMENT * rms(here).sum().item() if inexact(here.dtype) else 0
    return torch.allclose(there, here, rtol=0, atol=allowed, equal_nan=True)
