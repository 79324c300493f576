"""Functions that a check calls and whose source its repro holds too. Each may use only torch, gc and builtins.

A statistic takes pairs of runs, in float64 with the shape (pairs, 2, ...), and gives one number a pair.
The difference within a pair is centred whatever the operator, so no statistic needs to know a mean.
"""

import gc

import torch


def scaled_copy(tensor: torch.Tensor, factor: float = 1) -> torch.Tensor:
    """A new leaf with the same strides and offset."""
    flat = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    flat = flat.clone() if factor == 1 else flat * factor
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(tensor.requires_grad)


def live_bytes(device: str) -> int:
    """What the tensors made since gc.freeze() hold, or what an accelerator's allocator has handed out."""
    gc.collect()
    if torch.device(device).type in ("cuda", "xpu"):
        return torch.get_device_module(device).memory_allocated(device)
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def mean(runs: torch.Tensor) -> torch.Tensor:
    return runs.flatten(1).mean(1)


def mean_magnitude(runs: torch.Tensor) -> torch.Tensor:
    return runs.abs().flatten(1).mean(1)


def root_mean_square(runs: torch.Tensor) -> torch.Tensor:
    return runs.square().flatten(1).mean(1).sqrt()


def maximum(runs: torch.Tensor) -> torch.Tensor:
    return runs.flatten(1).amax(1)


def minimum(runs: torch.Tensor) -> torch.Tensor:
    return runs.flatten(1).amin(1)


def spread(runs: torch.Tensor) -> torch.Tensor:
    return runs.diff(dim=1).abs().flatten(1).mean(1)


def element(runs: torch.Tensor, index: int) -> torch.Tensor:
    return runs.reshape(len(runs), 2, -1)[..., index].mean(1)


def element_spread(runs: torch.Tensor, index: int) -> torch.Tensor:
    return runs.diff(dim=1).flatten(1)[:, index].abs()


def neighbour_covariance(runs: torch.Tensor, axis: int) -> torch.Tensor:
    change = runs.diff(dim=1)
    return (change * change.roll(1, axis + 2)).flatten(1).mean(1)


def neighbour_coupling(runs: torch.Tensor, axis: int) -> torch.Tensor:
    change = runs.diff(dim=1).abs()
    return (change * change.roll(1, axis + 2)).flatten(1).mean(1)


def periodicity(runs: torch.Tensor) -> torch.Tensor:
    change = runs.diff(dim=1).abs().flatten(1)
    power = torch.fft.rfft(change - change.mean(1, keepdim=True)).abs().square()
    return torch.fft.irfft(power, change.size(1))[:, 1:].amax(1) / change.size(1)


def mean_product(runs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (runs * others).flatten(1).mean(1)


def coupling(runs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (runs.diff(dim=1) * others.diff(dim=1)).abs().flatten(1).mean(1)


def imbalance(
    output: torch.Tensor, cotangent: torch.Tensor, gradient: torch.Tensor, leaf: torch.Tensor
) -> torch.Tensor:
    """Zero where the output is linear in the leaf and backward uses the draws that forward used."""
    forward, backward = (
        (output.diff(dim=1) * cotangent[:, :1]).flatten(1),
        (gradient.diff(dim=1) * leaf[:, :1]).flatten(1),
    )
    return (forward.sum(1) - backward.sum(1)).abs() / max(forward.size(1), backward.size(1))
