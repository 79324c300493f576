"""Finds the first ATen call of a sharded case that raises, or whose result differs from the same call on whole tensors.

Each call is given the gathered operands that it really met, so one that only inherits a wrong value is not blamed.
"""

import re
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from opparity import _torch_private as private
from opparity._cases.case import leaves, substitute
from opparity._checks.graph import Graph
from opparity._checks.reference import LiveReference
from opparity._checks.subject import Subject
from opparity._explain import kernels
from opparity._targets.base import Target
from opparity._targets.dtensor.target import Sharded


class AstrayError(Exception):
    """Names the call between markers, since only the text of an exception comes back from the ranks."""

    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        super().__init__(f"<<{private.op_name(op)}>><<{kernels.described(op, args, kwargs)}>>")


def first_astray(subject: Subject, reference: LiveReference, target: Target) -> tuple[str, str] | None:
    """The operator's name, and its kernel with the modes that it is given."""
    assert isinstance(target, Sharded)
    case, material = reference.case, reference.material
    try:
        with target.ranks_inside(_Watching):
            graph = Graph(target, [(subject, case, material)])
            graph.run([material], [reference.cotangents.fresh(target.device)], case.seed)
    except Exception as error:
        if named := re.search("<<(.+?)>><<(.+?)>>", f"{error} {error.__cause__}"):
            return named[1], named[2]
    return None


class _Watching(private.DispatchMode):
    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = leaves((args, kwargs), DTensor)
        if not operands or kernels.name_of(op) == "detach":
            return op(*args, **kwargs)
        whole = substitute((args, kwargs), torch.Tensor, _whole) if all(map(_can_gather, operands)) else None
        try:
            result = op(*args, **kwargs)
        except Exception:
            raise AstrayError(op, args, kwargs) from None
        if whole is not None and "empty" not in private.op_name(op):
            sizes = [_largest(tensor) for tensor in leaves(whole, torch.Tensor)]
            right = op(*whole[0], **whole[1])
            pairs = zip(_tensors(result, args, kwargs), _tensors(right, *whole), strict=False)
            if not all(_agree(got, expected, max(sizes)) for got, expected in pairs):
                raise AstrayError(op, args, kwargs)
        return result


def _tensors(result: Any, args: Any, kwargs: Any) -> list[Any]:
    """The operands too, since a kernel may write to one without saying so. A missing result keeps its place."""
    return [*(result if isinstance(result, tuple | list) else [result]), *leaves((args, kwargs), torch.Tensor)]


def _can_gather(tensor: DTensor) -> bool:
    """The partial result of an embedding or a gather can be summed only once."""
    return not any(hasattr(placement, "mask_buffer") for placement in tensor.placements)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()).clone()  # type: ignore[attr-defined]


def _fits(tensor: DTensor) -> bool:
    """Gathering a shard of the wrong size would abort the ranks."""
    shape, mesh = list(tensor.shape), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            step = -(-shape[dim] // mesh.size(axis))
            shape[dim] = max(min(step, shape[dim] - step * mesh.get_local_rank(axis)), 0)
    local = tensor.to_local()
    return list(local.shape) == shape or not (local.numel() or all(shape))


def _agree(got: Any, expected: Any, size: float) -> bool:
    """Coarsely, and without the positions, which may name either of two equal values."""
    if not (isinstance(got, DTensor) and isinstance(expected, torch.Tensor) and _can_gather(got)):
        return True
    if got.shape != expected.shape or not _fits(got):
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return True
    margin = torch.finfo(expected.dtype).eps ** 0.5 * max(size, _largest(expected))
    return torch.allclose(_whole(got).to(expected.dtype), expected, rtol=0, atol=margin, equal_nan=True)


def _largest(tensor: torch.Tensor) -> float:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if inexact and tensor.numel() else 0
