"""Rounding units, sizes of tensors, and the precision that settings and PyTorch's own flags grant."""

import cmath
import functools
import math
from dataclasses import dataclass

import torch

from opparity._core.vocabulary import Precision

TF32_UNIT = 2.0**-10
"""Twice that of float16, which has as many digits, since tensor cores truncate."""
_STEP_UNITS = {Precision.FLOAT16: 2.0**-11, Precision.BFLOAT16: 2.0**-8}
_OPERAND_UNITS = {Precision.TF32: TF32_UNIT, Precision.FLOAT8_E4M3FN: 2.0**-4, Precision.FLOAT8_E5M2: 2.0**-3}
"""These are formats for the operands of products. Nothing else computes in them."""
_FLAG_UNITS = {"tf32": TF32_UNIT, "bf16": _STEP_UNITS[Precision.BFLOAT16]}


@dataclass(frozen=True)
class AllowedPrecision:
    """The least rounding unit that each kind of operator is allowed."""

    everywhere: float = 0
    matmul: float = 0
    convolution: float = 0
    rnn: float = 0
    accumulation: float = 0
    """Of the partial sums of a float16 product."""
    working: float = 0
    """For a reference that may widen its inputs, where the subject need not follow it."""

    def of(self, input_unit: float, kind: str = "") -> float:
        """For an operator of this kind, whose coarsest input has this unit.

        A step that no narrow input reaches, such as a table of angles, has no reason to be narrower than float32.
        """
        working = min(self.working, max(input_unit, unit(torch.float32)))
        return max(self.everywhere, working, getattr(self, kind, 0))


@functools.cache
def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding. Doubled for float64, where the oracle rounds too."""
    eps = torch.finfo(dtype).eps
    return eps if eps < 1e-15 else eps / 2


def step_unit(dtype: torch.dtype) -> float:
    """The unit of a step on values of this dtype. Float8 is only stored, and is widened to compute."""
    return min(unit(dtype), unit(torch.bfloat16))


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def to_digits(values: torch.Tensor, rounding: float, truncate: bool = False) -> torch.Tensor:
    """Real values, rounded to the binary format that has this unit and no limit on its range."""
    fractions, exponents = torch.frexp(values)
    scale = 2.0 ** round(-math.log2(rounding))
    return torch.ldexp((fractions * scale).trunc() if truncate else (fractions * scale).round(), exponents) / scale


def inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """What a kernel for this dtype computes in."""
    return torch.float64 if unit(dtype) < 1e-15 else torch.float32


def all_finite(values: torch.Tensor) -> bool:
    """In one pass. It may say no for finite values whose sum overflows."""
    return cmath.isfinite(values.sum().item())


def differs(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The elements that are not equal, where NaN equals NaN."""
    return (left != right) & ((left == left) | (right == right))


def rms(values: torch.Tensor, axes: tuple[int, ...] | None = None) -> torch.Tensor:
    """The root mean square of the finite elements along some axes, by default all."""
    squares = values.abs().square().nan_to_num(0, 0, 0)
    axes = tuple(axis for axis in (range(values.ndim) if axes is None else axes) if -values.ndim <= axis < values.ndim)
    return (squares.mean(axes, keepdim=True) if axes else squares).sqrt()


def grants(precision: Precision | None, device: str) -> tuple[AllowedPrecision, list[str]]:
    """What is granted on this device, and a sentence about each grant."""
    kind = torch.device(device).type
    units = dict.fromkeys(("everywhere", "matmul", "convolution", "rnn", "accumulation"), 0.0)
    notes = []
    for operators, flag in _flags(kind).items():
        if flag in _FLAG_UNITS:
            units[operators] = _FLAG_UNITS[flag]
            notes.append(f"PyTorch's flags allow {flag} in float32 {operators} on {kind}, so that precision is granted")
    if kind == "cuda" and torch.backends.cuda.matmul.allow_fp16_accumulation:
        units["accumulation"] = unit(torch.float16)
        notes.append("PyTorch's flags let float16 products accumulate in float16 on cuda, so that is granted")
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        notes.append(f"autocast to {torch.get_autocast_dtype(kind)} is on")
        # On the CPU the reference runs under the same autocast, and the oracle sees its casts.
        units["everywhere"] = 0 if kind == "cpu" else unit(torch.get_autocast_dtype(kind))
    if precision:
        for operators in ("matmul", "convolution", "rnn") if precision in _OPERAND_UNITS else ("everywhere",):
            units[operators] = max(units[operators], (_STEP_UNITS | _OPERAND_UNITS)[precision])
        notes.append(f"{precision} precision is granted")
    return AllowedPrecision(**units), notes


def _flags(device_type: str) -> dict[str, str]:
    cuda, cudnn, onednn = (getattr(torch.backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    owners = {"cuda": (cuda, cudnn), "cpu": (onednn, onednn)}.get(device_type)
    if device_type == "xpu" and onednn.allow_tf32:
        return dict.fromkeys(("matmul", "convolution"), "tf32")
    if owners is None:
        return {}
    blas, engine = owners
    return {
        "matmul": blas.matmul.fp32_precision,
        "convolution": engine.conv.fp32_precision,
        "rnn": engine.rnn.fp32_precision,
    }
