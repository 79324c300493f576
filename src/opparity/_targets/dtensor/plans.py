"""A subject under the user's own plan, as seen from outside. Like `spmd`, this is copied into repro scripts."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from opparity._targets.dtensor.spmd import assert_agreement, from_all_ranks, is_same, map_leaves, to_whole, write_back

Backward = Callable[[Sequence[torch.Tensor | None]], Sequence[torch.Tensor | None]]


def under_plan(plan: Callable[..., Any], subject: Any, mesh: DeviceMesh) -> Callable[..., Any]:
    """Takes the subject's arguments, and sends gradients to them and to the unsharded parameters."""

    def call(*args: Any, **kwargs: Any) -> Any:
        twin = copy.deepcopy(subject) if named_state(subject) else subject
        owner = getattr(twin, "__self__", twin)
        made = plan(owner if isinstance(owner, torch.nn.Module) else twin, mesh)
        leaves = {t: t.detach().requires_grad_() for t in tensors_in((args, kwargs)) if t.requires_grad}
        args, kwargs = map_leaves(lambda v: leaves.get(v, v) if torch.is_tensor(v) else v, (args, kwargs))
        own = (twin if made is None or made is owner else made)(*args, **kwargs)
        own = map_leaves(to_whole, own)
        for name, tensor in named_state(subject).items():
            if not isinstance(tensor, torch.nn.Parameter):
                copy_buffer_back(tensor, named_state(twin).get(name))
        parameters = {name: tensor for name, tensor in named_state(subject).items() if tensor.requires_grad}
        result = map_leaves(lambda v: v.to(mesh.device_type) if torch.is_tensor(v) else v, from_holders(own))
        for output in tensors_in(result):
            output.requires_grad_(output.is_floating_point() or output.is_complex())

        def backward(weights: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
            def holders() -> list[torch.Tensor | None]:
                return [*leaves.values(), *map(named_state(twin).get, parameters)]

            scale = run_backward(tensors_in(own), weights, holders())
            gradients = [whole_gradient(holder) for holder in holders()]
            return [None if gradient is None else gradient * scale for gradient in gradients]

        return with_backward(result, [*leaves, *parameters.values()], backward)

    return call


def named_state(subject: Any) -> dict[str, torch.Tensor]:
    owner = getattr(subject, "__self__", subject)
    return dict(owner.named_parameters()) | dict(owner.named_buffers()) if isinstance(owner, torch.nn.Module) else {}


def copy_buffer_back(tensor: torch.Tensor, own: torch.Tensor | None) -> None:
    """A rank that never runs a layer keeps its buffers as they were, and has no say."""
    own = to_whole(own)
    after = from_holders(None if own is None or is_same(own, tensor) else own)
    if after is not None:
        write_back(tensor, after)


def from_holders(own: Any) -> Any:
    """The value that the ranks agree on. Those that have None, such as early pipeline stages, have no say."""
    held = [value for value in from_all_ranks(own) if value is not None]
    for copies in zip(*map(tensors_in, held), strict=True):
        assert_agreement(copies)
    return held[0] if held else None


def run_backward(
    outputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None], holders: Sequence[torch.Tensor | None]
) -> float:
    """The factor for the gradients. A pipeline schedule has already left those of its loss behind."""
    pairs = [(o, w.to(o.device)) for o, w in zip(outputs, weights, strict=False) if o.requires_grad and w is not None]
    given = [weight for weight in weights if weight is not None]
    if any(from_all_ranks(any(holder is not None and holder.grad is not None for holder in holders))):
        if len(given) == 1 and given[0].numel() == 1:
            return given[0].item()
        raise NotImplementedError("the plan runs its own backward pass, so the subject must return just the loss")
    if not any(from_all_ranks(bool(pairs))):
        raise NotImplementedError("no gradient flows through the plan")
    torch.autograd.backward([output for output, _ in pairs], [weight for _, weight in pairs])
    return 1


def whole_gradient(holder: torch.Tensor | None) -> torch.Tensor | None:
    return from_holders(None if holder is None else to_whole(holder.grad))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def with_backward(result: Any, leaves: Sequence[torch.Tensor], backward: Backward) -> Any:
    """`result`, attached to `leaves`. `backward` maps a cotangent for each of its tensors to their gradients."""

    class Attach(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
            ctx.set_materialize_grads(False)
            outputs = {tensor.detach(): tensor.requires_grad for tensor in tensors_in(result)}
            ctx.mark_non_differentiable(*(output for output, takes in outputs.items() if not takes))
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *weights: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
            with torch.enable_grad():
                return tuple(map(as_gradient_of, leaves, backward(weights)))

    attached = iter(Attach.apply(*leaves))
    return map_leaves(lambda leaf: next(attached) if torch.is_tensor(leaf) else leaf, result)


def as_gradient_of(leaf: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is not None and isinstance(leaf, DTensor):
        return DTensor.from_local(gradient.to(leaf.device), leaf.device_mesh)
    return None if gradient is None else gradient.to(leaf.device)
