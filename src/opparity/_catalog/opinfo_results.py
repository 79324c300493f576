"""The defined part of a result, for the bridged operators of which OpInfo compares more than PyTorch promises."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def _positive_diagonal(qr: Function, x: torch.Tensor, **keywords: Any) -> Any:
    """The factors are unique up to the signs of R's diagonal."""
    q, r = qr(x, **keywords)
    signs = r.detach().diagonal(0, -2, -1).sgn()
    return q * signs.unsqueeze(-2), r * signs.conj().unsqueeze(-1)


def _multiplied_out(lu: Function, *args: Any, **keywords: Any) -> Any:
    """Devices may choose other pivots."""
    factors, pivots, *info = lu(*args, **keywords)
    permutation, lower, upper = torch.lu_unpack(factors, pivots)
    return permutation @ lower @ upper, *info


def _ordered_spectrum(eig: Function, x: torch.Tensor) -> Any:
    """Eigenvalues come in any order and eigenvectors in any phase. The key tells a conjugate pair apart."""
    values, vectors = eig(x)
    order = (values.real + values.imag / 3).detach().argsort(-1)
    return values.gather(-1, order), vectors.abs().gather(-1, order.unsqueeze(-2).expand(vectors.shape))


def _with_statistics(norm: Function, x: torch.Tensor, *args: Any, **keywords: Any) -> Any:
    """A device may keep the statistics of half-precision input in float32, and may add a workspace of its own."""
    output, *statistics = norm(x, *args, **keywords)[:3]
    return output, *(values.to(x.dtype) if x.dtype.itemsize == 2 else values for values in statistics)


def _statistics_in_training(norm: Function, *args: Any, **keywords: Any) -> Any:
    """In evaluation there are none to save: the CPU returns empty tensors, and CUDA the running statistics."""
    results = _with_statistics(norm, *args, **keywords)
    # Every overload ends with training, momentum and eps.
    return results if args[-3] else results[:1]


DEFINED: dict[str, Function] = {
    "qr": _positive_diagonal,
    "lu": _multiplied_out,
    "linalg.lu_factor_ex": _multiplied_out,
    "linalg.eig": _ordered_spectrum,
    "native_layer_norm": _with_statistics,
    "_batch_norm_with_update": _with_statistics,
    "native_batch_norm": _statistics_in_training,
    "_native_batch_norm_legit": _statistics_in_training,
}
"""By catalog name, each an entry's `defined_part`."""
