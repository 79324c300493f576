"""What one run of a call leaves behind, as a flat table."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch

from opparity._cases import tree


class Slot(NamedTuple):
    """Where a value was seen. An output's name is its path, such as `[0]['loss']`; any other's is its tensor's."""

    kind: Literal["output", "input", "gradient", "second"]
    name: str

    def __str__(self) -> str:
        words = {"output": "result{}", "input": "{} after the call", "gradient": "the gradient of {}"}
        return words.get(self.kind, "the second derivative in {}").format(self.name)


Observation = dict[Slot, Any]


class Staged(NamedTuple):
    """A run of the reference that is ready to start, on tensors of its own."""

    tensors: dict[str, torch.Tensor]
    run: Callable[[], Observation]
    pure_torch: bool
    """The reference is known to compute with PyTorch's operators alone."""
    cotangents: dict[Slot, torch.Tensor]
    """The incoming gradients that the run will use."""


class Experiment(Protocol):
    def __call__(self, change: Callable[[str, torch.Tensor], torch.Tensor] | None = None) -> Staged:
        """Stage the reference, with `change(name, tensor)` in place of each input."""


def outputs_of(result: Any) -> Observation:
    return {Slot("output", path): leaf for path, leaf in tree.flatten(result)}


def is_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def as_tensor(value: Any) -> torch.Tensor | None:
    """A leaf's numbers as a plain CPU tensor, or None if it has none."""
    if type(value) is torch.Tensor and _is_plain(value):
        return value
    if is_numpy(value):
        return torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.complex128)
    if not isinstance(value, torch.Tensor):
        return None
    value = value.detach()
    if value.is_nested:
        with warnings.catch_warnings(action="ignore"):
            value = value.to_padded_tensor(0)
    if value.is_quantized:
        value = value.dequantize()
    if value.layout != torch.strided:
        value = value.to_dense()
    return value.cpu().resolve_conj().resolve_neg()


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def identical(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Equal everywhere, with NaN equal to NaN."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if left.dtype == torch.complex32 or (left.dtype.itemsize == 1 and left.is_floating_point()):
        left, right = (side.to(torch.complex64) for side in (left, right))
    if torch.equal(left, right):
        return True
    may_hold_nan = (left.is_floating_point() or left.is_complex()) and left.sum().isnan()
    return bool(may_hold_nan and ((left == right) | ((left != left) & (right != right))).all())
