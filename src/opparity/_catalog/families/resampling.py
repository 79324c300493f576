"""Resizing, warping, padding and rearranging images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import FLOATS, op
from opparity._catalog.windows import MOST_OUTPUT, each, lengths, per_axis, room

_SCALES = (2, 0.5, 1.5, 2.0, 0.7, 1.3, 1.0, 1.05, 0.3, 2.6)
_SMOOTH_MODES = {1: ("linear",), 2: ("bilinear", "bicubic", "bilinear", "bicubic", "lanczos"), 3: ("trilinear",)}


def _resized(d: Draw, planes: Sequence[int], rank: int) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The lengths of an image, and the keywords that give its new ones."""
    if d.chance(0.5):
        scale = per_axis(d, rank, *_SCALES)
        factors = each(scale, rank)
        spatial = lengths(d, [math.ceil(1 / factor) for factor in factors], (*planes, math.ceil(math.prod(factors))))
        return spatial, {"scale_factor": scale, "recompute_scale_factor": d.maybe(True, False)}
    spatial, size = lengths(d, [1] * rank, planes), lengths(d, [1] * rank, planes)
    return spatial, {"size": min(size) if d.chance(0.2) else size}


@op("F.interpolate", dtypes=(*FLOATS, torch.uint8))
def interpolate(d: Draw) -> Arguments:
    rank, planes = d.pick(1, 2, 2, 2, 3), (d.size(), d.size(1))
    spatial, keywords = _resized(d, planes, rank)
    # The manual does not say how a blend of integers is rounded, and the CPU's kernels use fixed-point weights.
    if d.floating and d.chance(0.55):
        mode = d.pick(*_SMOOTH_MODES[rank])
        keywords["align_corners"] = OMIT if mode == "lanczos" else d.chance(0.3) or d.maybe(False)
        keywords["antialias"] = mode == "lanczos" or (rank == 2 and d.chance(0.3)) or d.maybe(False)
    else:
        mode = d.pick(OMIT, "nearest-exact", "area", "nearest")
    return call(d.tensor((*planes, *spatial)), **keywords, mode=mode)


@op("F.grid_sample", dtypes=FLOATS)
def grid_sample(d: Draw) -> Arguments:
    rank, planes = d.pick(2, 2, 3), (d.size(), d.size(1))
    spatial, sampled = lengths(d, [1] * rank, planes), lengths(d, [1] * rank, planes)
    # Coordinates become integers, which C++ leaves undefined for huge and non-finite ones.
    grid = d.tensor((planes[0], *sampled, rank), Domain(mild=True, finite=True, also=(-1, 1, 0)))
    return call(
        d.tensor((*planes, *spatial)),
        grid,
        mode=d.pick(OMIT, "nearest", "bilinear", *["bicubic"] * (rank == 2)),
        padding_mode=d.pick(OMIT, "border", "reflection", "zeros"),
        align_corners=d.pick(False, True, OMIT),
    )


@op("F.affine_grid", dtypes=FLOATS)
def affine_grid(d: Draw) -> Arguments:
    rank, batch = d.pick(2, 3), d.size(1)
    size = [batch, d.pick(1, 3), *lengths(d, [1] * rank, (batch, rank))]
    return call(d.tensor((batch, rank, rank + 1)), size, align_corners=d.pick(False, True, OMIT))


def _blocks(d: Draw) -> tuple[tuple[int, ...], int, int, int, int]:
    """Leading axes, channels, height and width before they are multiplied, and the factor."""
    return d.shape((1, 0, 2)), d.size(1), d.size(1), d.size(1), d.pick(2, 1, 3)


@op("F.pixel_shuffle")
def pixel_shuffle(d: Draw) -> Arguments:
    leading, channels, height, width, factor = _blocks(d)
    return call(d.tensor((*leading, channels * factor**2, height, width)), factor)


@op("F.pixel_unshuffle")
def pixel_unshuffle(d: Draw) -> Arguments:
    leading, channels, height, width, factor = _blocks(d)
    return call(d.tensor((*leading, channels, height * factor, width * factor)), factor)


def _numpy_channel_shuffle(x: Any, groups: int) -> Any:
    return x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()]


@op("F.channel_shuffle F.native_channel_shuffle", numpy=_numpy_channel_shuffle)
def channel_shuffle(d: Draw) -> Arguments:
    groups = d.size(1)
    return call(d.tensor((d.size(), groups * d.size(1), *d.shape((2, 1, 3), least=1))), groups)


def _numpy_pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Any:
    if min(pad) < 0:
        raise NotImplementedError("NumPy has no negative padding.")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    name: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return np.pad(x, widths, name, **({"constant_values": value} if mode == "constant" else {}))


def _widths(d: Draw, length: int, most: int, mode: Any) -> tuple[int, int]:
    """What is added to each end of an axis. Negative widths cut, and leave at least one element."""
    before = max(min(d.pick(1, 0, 2, 3, -1, 5, -2), most), 1 - length)
    after = max(min(d.pick(0, 1, 2, 3, -1, 4), most), 1 - length - min(before, 0))
    # Wrapping around more than is left after the cut has no meaning: PyTorch returns uninitialised memory.
    # Reflecting more works only if the cut comes last, and the manual does not say that it does.
    left = length + min(before, 0) + min(after, 0)
    most = {"circular": left, "reflect": left - 1}.get(mode, most)
    return min(before, most), min(after, most)


@op("F.pad", numpy=_numpy_pad)
def pad(d: Draw) -> Arguments:
    mode, rank = d.pick(OMIT, "reflect", "replicate", "circular", "constant"), d.pick(1, 2, 3)
    constant = mode in (OMIT, "constant")
    planes = d.shape((0, 1, 2)) if constant else (*d.shape((1, 0)), d.size(1))
    spatial = lengths(d, [1] * rank, planes)
    widest = max(int(room(*planes, *spatial, budget=4 * MOST_OUTPUT) ** (1 / rank)) - 1, 1)
    caps = [min({"reflect": length - 1, "circular": length}.get(mode, widest), widest) for length in spatial]
    ends = [_widths(d, length, cap, mode) for length, cap in zip(spatial, caps, strict=True)]
    widths = [width for pair in reversed(ends) for width in pair]
    value = d.maybe(d.scalar(), *[-math.inf] * d.dtype.is_floating_point) if constant else OMIT
    return call(d.tensor((*planes, *spatial)), tuple(widths), mode=mode, value=value)
