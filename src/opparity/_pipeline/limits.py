"""The most that one case may hold, which follows the memory at hand."""

import contextlib
from pathlib import Path
from typing import Any

import psutil
import torch

from opparity._cases import given, tree
from opparity._cases.case import Case
from opparity._core.errors import UsageError

COPIES = 6
"""Of its inputs, that a check holds at least: its own, one for each side, and the results."""
_ALWAYS_FITS = 2**24


def free_memory() -> int:
    """In bytes, within a container's limit and the process's own."""
    process, found = psutil.Process(), [psutil.virtual_memory().available]
    used = process.memory_info()
    with contextlib.suppress(OSError, ValueError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        found.append(cap - used.vms)
    return max(min(found), 0)


def excess_of(case: Case) -> str | None:
    size = sum(tensor.numel * tensor.dtype.itemsize for tensor in case.tensors.values())
    too_large = size > _ALWAYS_FITS and size * COPIES > free_memory()
    return "its tensors are too large for the free memory, unless --huge is given" if too_large else None


def refuse_large(name: str, inputs: Any, remedy: str = "") -> None:
    """Before anything is copied."""
    size = sum(map(_bytes_in, tree.tensors_in(inputs)))
    if size > _ALWAYS_FITS and size * COPIES > (free := free_memory()):
        raise UsageError(
            f"The inputs and weights of {name} hold {_in_gib(size)}. A check needs at least {COPIES} times that, "
            f"and {_in_gib(free)} of memory are free. Make them smaller{remedy}."
        )


def _bytes_in(tensor: torch.Tensor) -> int:
    """An expanded tensor counts in full, and a view with the gaps that it spans, since copies keep both."""
    if not given.is_dense(tensor) or not tensor.numel():
        return 0
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(tensor.numel(), span) * tensor.element_size()


def _in_gib(size: int) -> str:
    return f"{size / 2**30:,.4g} GiB"
