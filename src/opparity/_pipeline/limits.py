"""The most that one case may hold. The judge keeps tens of copies, many of them in float64."""

from typing import Any

import torch

from opparity._cases import given, tree
from opparity._cases.case import Case
from opparity._core.errors import UsageError

MOST_BYTES = 2**30


def excess_of(case: Case) -> str | None:
    size = sum(tensor.numel * tensor.dtype.itemsize for tensor in case.tensors.values())
    return f"its tensors hold more than {_in_gib(MOST_BYTES)}, which needs --huge" if size > MOST_BYTES else None


def refuse_large(name: str, inputs: Any) -> None:
    """Before anything is copied."""
    if (size := sum(map(_bytes_in, tree.tensors_in(inputs)))) > MOST_BYTES:
        raise UsageError(
            f"The inputs and weights of {name} hold {_in_gib(size)}, and the limit for one case is "
            f"{_in_gib(MOST_BYTES)}. Make them smaller, or pass --huge if there is memory for tens of copies."
        )


def _bytes_in(tensor: torch.Tensor) -> int:
    """An expanded tensor counts in full, and a view with the gaps that it spans, since copies keep both."""
    if not given.is_dense(tensor) or not tensor.numel():
        return 0
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(tensor.numel(), span) * tensor.element_size()


def _in_gib(size: int) -> str:
    return f"{size / 2**30:,.4g} GiB"
