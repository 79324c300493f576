"""Which steps of a program write, and whether eager defines what they leave behind."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from opparity._cases.case import Step, leaves
from opparity._cases.layouts import overlaps, span
from opparity._catalog.op import resolve


class Undefined(Exception):
    """The result of the step depends on the order in which its elements are written."""


def writes(step: Step) -> bool:
    """Whether the step changes its first argument."""
    return step.op == "Tensor.__setitem__" or (step.op.endswith("_") and not step.op.endswith("__"))


def run_step(step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run it on real tensors. PyTorch itself notices only the overlaps of dense tensors."""
    if writes(step):
        targets = [args[0][args[1]]] if step.op == "Tensor.__setitem__" else leaves(args[0], torch.Tensor)
        _refuse_overlap(targets, leaves((tuple(args[1:]), kwargs), torch.Tensor))
    return (operator.getitem if step.op == "getitem" else resolve(step.op))(*args, **kwargs)


def shares_storage(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.untyped_storage() is right.untyped_storage()


def _refuse_overlap(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for number, target in enumerate(targets):
        others = (*sources, *targets[:number])
        if overlaps(target.shape, target.stride()) or any(_meet(target, other) for other in others):
            raise Undefined


def _meet(left: torch.Tensor, right: torch.Tensor) -> bool:
    if not shares_storage(left, right):
        return False
    first, second = ((t.shape, t.stride(), int(t.storage_offset())) for t in (left, right))
    touched = torch.zeros(max(span(*first), span(*second)), dtype=torch.bool, device="cpu")
    touched.as_strided(*first).fill_(True)
    return bool(touched.as_strided(*second).any())
