"""What this machine reaches on a large matrix product and on a large copy."""

import functools
import time
from collections.abc import Callable, Sequence

import torch

from opparity._profile.arguments import tensors
from opparity._profile.rows import Row

_LONG_ENOUGH = 0.02
_COPIED = 1 << 28
"""Bytes: more than any cache holds."""


def setting(rows: Sequence[Row]) -> tuple[str, str]:
    """The device, and the dtype of the call with the most FLOPs."""
    accelerator = torch.accelerator.current_accelerator() if any(row.kernels for row in rows) else None
    heaviest = max(rows, key=lambda row: row.flops or 0)
    dtypes = (tensor.dtype or "" for tensor in tensors(heaviest.arguments or ()))
    usual = (dtype for dtype in dtypes if dtype in ("float16", "bfloat16", "float32", "float64"))
    return str(accelerator or "cpu"), next(usual, "float32")


def flops_per_s(device: str, dtype: str) -> float:
    best = 0.0
    for side in (256, 512, 1024, 2048, 4096, 8192):
        a, result = (torch.full((side, side), 0.01, device=device, dtype=getattr(torch, dtype)) for _ in range(2))
        seconds = _fastest(functools.partial(torch.mm, a, a, out=result), device)
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def bytes_per_s(device: str) -> float:
    source, target = (torch.ones(_COPIED // 4, device=device, dtype=torch.float32) for _ in range(2))
    return 2 * _COPIED / _fastest(lambda: target.copy_(source), device)


def _fastest(work: Callable[[], object], device: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(4))
