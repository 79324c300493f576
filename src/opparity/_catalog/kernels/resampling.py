"""The modes of resizing and padding that their public operators draw too rarely for a short sweep."""

from functools import partial
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Draw
from opparity._catalog.windows import lengths
from opparity._catalog.written import WIDE, by_schema

_INCOMING = Domain(mild=True, grad=False)
_BUDGET = 40_000


def _image(d: Draw, rank: int) -> tuple[int, ...]:
    planes = d.size(1, 9), d.size(1, 35)
    return (*planes, *lengths(d, [1] * rank, planes, _BUDGET))


def _resizing(d: Draw, rank: int, corners: bool = True) -> dict[str, Any]:
    shape = _image(d, rank)
    size = lengths(d, [1] * rank, shape[:2], _BUDGET)
    return {
        "self": d.tensor(shape),
        "grad_output": d.tensor((*shape[:2], *size), _INCOMING),
        "input_size": shape,
        "output_size": size,
        "align_corners": corners and d.pick(False, True),
    }


def _padding(d: Draw, rank: int) -> dict[str, Any]:
    shape = _image(d, rank)
    ends = [(d.integer(0, min(length - 1, 3)), d.integer(0, min(length - 1, 3))) for length in shape[2:]]
    padded = [length + sum(pair) for length, pair in zip(shape[2:], ends, strict=True)]
    return {
        "self": d.tensor(shape),
        "grad_output": d.tensor((*shape[:2], *padded), _INCOMING),
        "padding": [width for pair in reversed(ends) for width in pair],
    }


def _sampling(d: Draw) -> dict[str, Any]:
    shape = _image(d, 2)
    size = lengths(d, [1, 1], shape[:2], _BUDGET)
    return {
        "input": d.tensor(shape, _INCOMING),
        "grid": d.tensor((shape[0], *size, 2), _INCOMING),
        "grad_output": d.tensor((*shape[:2], *size), _INCOMING),
        "interpolation_mode": d.pick(0, 2),
        "padding_mode": d.pick(0, 1, 2),
        "align_corners": d.pick(False, True),
    }


by_schema("_upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward", partial(_resizing, rank=2), dtypes=WIDE)
by_schema(
    "_upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward", partial(_resizing, rank=2, corners=False), dtypes=WIDE
)
by_schema("upsample_linear1d upsample_linear1d_backward", partial(_resizing, rank=1))
for _rank in (1, 2, 3):
    by_schema(
        f"_upsample_nearest_exact{_rank}d _upsample_nearest_exact{_rank}d_backward", partial(_resizing, rank=_rank)
    )
    for _mode in ("reflection", "replication"):
        by_schema(f"{_mode}_pad{_rank}d {_mode}_pad{_rank}d_backward", partial(_padding, rank=_rank))
by_schema("_grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward", _sampling, dtypes=(torch.float32,))
