"""Optional arguments that several families draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opparity._cases.draw import Draw

Keywords = Mapping[str, Sequence[Any]]
"""The values of each optional argument."""

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By the rank that each needs."""


def optional(d: Draw, keywords: Keywords | None) -> dict[str, Any]:
    """For each keyword, one of its values or `OMIT`."""
    return {key: d.maybe(*values) for key, values in (keywords or {}).items()}


def memory_format(d: Draw, ndim: int) -> Any:
    """For a result of this rank, or `OMIT`."""
    return d.maybe(torch.preserve_format, torch.contiguous_format, CHANNELS_LAST.get(ndim, torch.contiguous_format))
