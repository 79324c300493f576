"""The kernels among which `convolution` chooses, below the level that a dispatch mode sees."""

from functools import partial
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Draw
from opparity._catalog.windows import lengths, reaches
from opparity._catalog.written import by_schema

_OPERAND = Domain(mild=True, grad=False, contiguous=True)
"""`convolution` makes its operands contiguous first, and some of these kernels rely on that."""
_BUDGET = 20_000
_FLAGS = dict.fromkeys(("benchmark", "deterministic", "cudnn_enabled", "allow_tf32"), False)


def convolution(
    d: Draw, rank: int, transposed: bool = False, dilated: bool = True, grouped: bool = False
) -> dict[str, Any]:
    """With every argument spelled out for each axis, and with the gradient that its backward pass takes."""

    def per_axis(*options: int) -> tuple[int, ...]:
        return tuple(d.pick(*options) for _ in range(rank))

    kernel, stride = per_axis(1, 3, 2), per_axis(1, 2, 3)
    dilation, groups = per_axis(1, 2) if dilated else (1,) * rank, d.pick(1, 2, 3) if grouped else 1
    reach = reaches(kernel, dilation, rank)
    padding = tuple(d.integer(0, (extent - 1) // 2) for extent in reach)
    batch, inputs, outputs = d.size(1, 5), d.size(1, 17), d.size(1, 17)
    spatial = lengths(d, reach, (batch, groups, max(inputs, outputs), *(stride if transposed else ())), _BUDGET)
    axes = zip(spatial, padding, reach, stride, strict=True)
    positions = [(length + 2 * pad - extent) // step + 1 for length, pad, extent, step in axes]
    image = d.tensor((batch, groups * inputs, *spatial), _OPERAND)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    return _FLAGS | {
        "self": image,
        "input": image,
        "weight": d.tensor((*channels, *kernel), _OPERAND),
        "bias": d.tensor((groups * outputs,), _OPERAND) if d.chance(0.6) else None,
        "grad_output": d.tensor((batch, groups * outputs, *positions), _OPERAND),
        "kernel_size": kernel,
        "stride": stride,
        "padding": padding,
        "output_padding": tuple(d.integer(0, step - 1) if transposed else 0 for step in stride),
        "dilation": dilation,
        "transposed": transposed,
        "groups": groups,
        "output_mask": (True, True, True),
    }


by_schema("_convolution", lambda d: convolution(d, d.pick(2, 1, 3), d.pick(False, True), grouped=True))
by_schema("_slow_conv2d_forward _slow_conv2d_backward.output_mask", partial(convolution, rank=2, dilated=False))
by_schema("slow_conv3d_forward", partial(convolution, rank=3, dilated=False))
by_schema("mkldnn_convolution", lambda d: convolution(d, d.pick(2, 3), grouped=True), dtypes=(torch.float32,))
for _rank in (2, 3):
    by_schema(f"slow_conv_dilated{_rank}d", partial(convolution, rank=_rank))
    by_schema(f"slow_conv_transpose{_rank}d", partial(convolution, rank=_rank, transposed=True))
