"""What every rank does with a call. Repro scripts get these functions as source, so they use only torch."""

import copy
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement


def join_mesh(rank: int, shape: tuple[int, ...], device: str, store: str) -> DeviceMesh:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device == "cuda":
        torch.cuda.set_device(rank)
    size = math.prod(shape)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    return dist.init_device_mesh(device, shape, mesh_dim_names=("dp", "tp")[-len(shape) :])


def run_sharded(
    fn: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    mesh: DeviceMesh,
    placements: Sequence[Sequence[Placement] | None],
    gather: Callable[[Any], Any],
    module: torch.nn.Module | None = None,
) -> Any:
    """Whole tensors in and out, DTensors in between. The state of `module` comes last in `placements`."""
    state = [*module.parameters(), *module.buffers()] if module is not None else []
    everything, spread = [*tensors, *state], {}
    for tensor, where in zip(everything, placements, strict=True):
        if where is not None and tensor not in spread:
            spread[tensor] = to_dtensor(tensor, mesh, where, everything, gather)
    if module is not None:
        install_state(module, spread)
    before = [(d.to_local().detach().clone(), (d.placements, d.requires_grad)) for d in spread.values()]
    result = fn(*[spread.get(tensor, tensor) for tensor in tensors])
    changed = [
        (d.placements, d.requires_grad) != traits or not is_same(d.to_local(), local)
        for d, (local, traits) in zip(spread.values(), before, strict=True)
    ]
    dist.all_reduce(anywhere := torch.tensor(changed, dtype=torch.int32, device=mesh.device_type))
    for (tensor, dtensor), written in zip(spread.items(), anywhere, strict=True):
        if written:
            write_back(tensor, gather(dtensor))
    originals = {id(dtensor): tensor for tensor, dtensor in spread.items()}
    return map_leaves(lambda leaf: originals[id(leaf)] if id(leaf) in originals else gather(leaf), result)


def to_dtensor(
    tensor: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    company: Sequence[torch.Tensor],
    gather: Callable[[Any], Any],
) -> DTensor:
    """A leaf that hands its gradient on to `tensor`."""
    local = tensor.detach().to(mesh.device_type)
    if axes := [axis for axis, placement in enumerate(placements) if placement.is_partial()]:
        local = own_summand(local, mesh, axes, company)
    for axis, placement in enumerate(placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            step = -(-local.shape[dim] // mesh.size(axis))
            start = step * mesh.get_local_rank(axis)
            local = local[(slice(None),) * dim + (slice(start, start + step),)]
    dense = torch.empty_like(tensor, device="meta")
    local = local.clone(memory_format=torch.contiguous_format if dense.is_contiguous() else torch.preserve_format)
    leaf: Any = DTensor.from_local(local, mesh, placements, shape=dense.shape, stride=dense.stride()).detach()
    if isinstance(tensor, torch.nn.Parameter):
        leaf = torch.nn.Parameter(leaf, requires_grad=False)
    if tensor.requires_grad:
        leaf.requires_grad_().register_post_accumulate_grad_hook(lambda t: setattr(tensor, "grad", gather(t.grad)))
    return leaf


def own_summand(
    tensor: torch.Tensor, mesh: DeviceMesh, axes: Sequence[int], company: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Summands of both signs expose more, but an infinite factor would rightly turn them into NaN."""
    index, count = 0, 1
    for axis in axes:
        index, count = index * mesh.size(axis) + mesh.get_local_rank(axis), count * mesh.size(axis)
    sizes = [other.abs() for other in company if other.is_floating_point() or other.is_complex()]
    tame = all(((size > torch.finfo(size.dtype).tiny ** 0.5) & (size < 100)).all() for size in sizes)
    return exact_summand(tensor, index, count, tame)


def exact_summand(tensor: torch.Tensor, index: int, count: int, both_signs: bool) -> torch.Tensor:
    """One of `count` tensors that add up to `tensor` exactly, in any order.

    For each element, all ranks but one hold the same few leading bits, and the last holds what is left.
    """
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(exact_summand(parts, index, count, both_signs).contiguous())
    position = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    overshoots = (position % 3 == 0) & (tensor.double().abs() < 100) & (both_signs and tensor.dtype.is_signed)
    fraction = torch.where(overshoots, 1.25, 0.375 + 0.125 * (position % 4)) / max(count - 1, 1)
    mantissa, exponent = tensor.double().frexp()
    share = ((mantissa * fraction * 128).trunc() * 2.0 ** (exponent.double() - 7)).to(tensor.dtype)
    summand = torch.where(position % count == index, tensor - share * (count - 1), share)
    return torch.where(tensor.isfinite(), summand, tensor)


def install_state(module: torch.nn.Module, spread: dict[torch.Tensor, DTensor]) -> None:
    for part in module.modules():
        for named in (part.named_parameters, part.named_buffers):
            for name, tensor in list(named(recurse=False, remove_duplicate=False)):
                setattr(part, name, spread.get(tensor, tensor))


def to_whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def to_agreed_whole(value: Any) -> Any:
    assert_agreement(from_all_ranks(value := to_whole(value)))
    return value


def from_all_ranks(value: Any) -> list[Any]:
    copies: list[Any] = [None] * dist.get_world_size()
    # Copying waits for a collective that may still be writing to the tensor. Pickling does not.
    own = map_leaves(lambda leaf: leaf.detach().to("cpu", copy=True) if torch.is_tensor(leaf) else leaf, value)
    dist.all_gather_object(copies, own)
    return copies


def assert_agreement(copies: Sequence[Any]) -> None:
    for other in copies[1:] if isinstance(copies[0], torch.Tensor | int | float | complex) else ():
        if not is_same(torch.as_tensor(copies[0]), torch.as_tensor(other)):
            first, second = (" ".join(str(each).split())[:70] for each in (copies[0], other))
            raise AssertionError(f"ranks disagree about a replicated value: {first} against {second}")


def is_same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | (left.isnan() & right.isnan())).all())


def write_back(tensor: torch.Tensor, after: torch.Tensor) -> None:
    """Repeat an in-place update on the whole tensor."""
    after = after.to(tensor.device)
    if tensor.shape != after.shape:
        tensor.data = after.detach()
    if after.requires_grad and not tensor.requires_grad:
        tensor.copy_(after)
    elif not is_same(tensor, after):
        tensor.detach().copy_(after.detach())


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = copy.copy(value)
        fields = value if isinstance(value, dict) else vars(value)
        for key in list(fields):
            fields[key] = map_leaves(change, fields[key])
        return value
    return change(value)
