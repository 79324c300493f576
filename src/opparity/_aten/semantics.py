"""How an ATen operator rounds, told from its name, its arguments and its shapes.

An operator that no pattern names is taken to round, which can only make the judge milder.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._aten.precision import inexact
from opparity._cases.case import leaves


def _names(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


_EXACT = _names(r"""
    clone cat stack index _unsafe_index index_select gather take flip rev roll repeat tril triu where
    masked_(fill|select|scatter) scatter (_unsafe_|_)?index_put(_impl)? index_(copy|fill) put .*_copy
    (slice|select|diagonal|as_strided)_(scatter|backward) constant_pad_nd (reflection|replication)_pad\dd
    embedding im2col pixel_(un)?shuffle channel_shuffle diag_embed block_diag _?upsample_nearest(_exact)?\dd
    fill zero (new_)?(zeros|ones|full)(_like)? scalar_tensor eye neg abs sign sgn copysign conj_physical complex
    relu (threshold|hardtanh|hardshrink)(_backward)? softshrink_backward clamp(_min|_max)? heaviside nan_to_num
    f?(max|min)(imum)? a(max|min) aminmax _?cum(max|min)(_helper)? sort topk kthvalue (nan)?median mode _?unique.*
    (adaptive_|fractional_)?max_pool\dd(_with_indices)? max_unpool\dd floor ceil round trunc frac remainder fmod
    nextafter frexp
""")
_CASTS = _names("_to_copy copy to convert_element_type")
_NARROW = _names(r"nextafter frexp fractional_max_pool\dd _?histogram.*")
_UNORDERED = _names("sort topk kthvalue (nan)?median mode")
_EXTREMES = _names(r".*(max|min)(?!_backward).* clamp sort topk kthvalue (nan)?median mode")
_ARITHMETIC = _names("add r?sub mul div true_divide floor_divide reciprocal sqrt addcmul addcdiv lerp .*_backward")
_MATMUL = _names(r".*mm(_.*)? .*mv v?dot .*linear matmul .*attention.* _cdist_forward _euclidean_dist")
_CONVOLUTION = _names(r".*convolution.* .*conv(_transpose)?\dd.* conv_tbc")
_DENSE = _names(r"_?fft.* _?linalg_(?!vector_norm|cross).* .*cholesky.* triangular_solve lu_.* geqrf ormqr svd histc")
_CANCELLING = _names(
    r"_ctc_loss_backward affine_grid_generator_backward grid_sampler_\dd_backward _?upsample_bicubic.*_backward"
)
_TRANSPOSING = _names("_linalg_det _linalg_slogdet _linalg_solve_ex")
_SEQUENTIAL = _names(r".*attention.* .*ctc_loss.* .*rnn.* .*lstm.* .*gru.* _?[cp]dist.* multi.*margin_loss.*")
_RESAMPLING = _names(r"_?upsample_(?!nearest).* .*grid_sampler.* affine_grid.*")
_SCATTERING = _names(r"""
    index_add index_reduce scatter(_add|_reduce)? (_unsafe_|_)?index_put(_impl)? put bincount .*embedding.*backward
    _embedding_bag.* .*max_pool.*backward .*_accumulate
""")
_SUMMING = _names(r"(nan)?sum mean cumsum trace .*avg_pool.* col2im")


@dataclass(frozen=True)
class Semantics:
    name: str
    exact: bool
    """Selects or moves values without rounding them."""
    cast: bool
    narrow: bool
    """What it selects depends on the bits of its dtype, so it cannot be widened."""
    pointwise: bool
    approximate: bool
    """Is a library function, good to a few ulps and not correctly rounded."""
    unordered: bool
    """May return any of several tied positions."""
    selects: bool
    """Picks among the elements of its tensors, so that a tie is a kink."""
    kind: str
    """`matmul`, `convolution`, `rnn` or empty: what lower precision can be granted to."""
    dense: bool
    """Is accurate relative to a whole row or matrix, and not element by element."""
    least_size: float
    """What a dense operator's terms amount to even where its values are all near zero."""
    cancels: bool
    """Takes differences of terms as large as its arguments, with no decomposition to show it."""
    logarithmic: bool
    """Takes the logarithm of a sum that may be near 1, with no decomposition to show it."""
    recurrence: bool
    """Is a polynomial of exact degree `n`, whose recurrence adds terms of size 1 however small its argument is."""
    transposes: bool
    """Factorises the transpose of a contiguous matrix, and its recorded backward pass relies on which it was."""
    resampling: bool
    scattering: bool
    """Adds into its output, so the output's dtype is the accumulator."""
    summing: bool
    depth: float
    """The number of terms behind one element."""

    @property
    def fused(self) -> bool:
        """Does several steps, in an order of its own choosing."""
        return not (self.exact or self.pointwise or self.cast)


def describe(op: Any, arguments: dict[str, Any], results: Sequence[torch.Tensor]) -> Semantics:
    namespace, name = _split(op)
    inputs = leaves(arguments, torch.Tensor)
    combines = bool(arguments.get("accumulate") or arguments.get("reduce") or arguments.get("decimals"))
    modulus = name in ("abs", "sgn") and any(tensor.is_complex() for tensor in inputs)
    ours = namespace in ("aten", "prims")
    cast = bool(_CASTS.fullmatch(name))
    exact = ours and not cast and bool(_EXACT.fullmatch(name)) and not (combines or modulus)
    exact |= not any(inexact(result.dtype) for result in results)
    kind = "convolution" if _CONVOLUTION.fullmatch(name) else "matmul" if _MATMUL.fullmatch(name) else ""
    resampling = bool(_RESAMPLING.fullmatch(name))
    kind = "rnn" if re.search("rnn|lstm|gru", name) else "" if resampling else kind
    pointwise = _is_pointwise(namespace, name)
    dense, scattering = bool(_DENSE.fullmatch(name)), not exact and bool(_SCATTERING.fullmatch(name))
    depth = 1.0
    if not (exact or cast or pointwise):
        by_axis = dense or not ours or bool(_SEQUENTIAL.fullmatch(name))
        depth = max(1, *_depths(name, arguments, inputs, results, bool(kind), by_axis, scattering))
    # A ramp or a window is computed from its position, so its zeros are no more exact than its neighbours.
    dense |= not (inputs or exact)
    return Semantics(
        name=name,
        exact=exact,
        cast=cast,
        narrow=bool(_NARROW.fullmatch(name)),
        pointwise=pointwise,
        approximate=pointwise and not (exact or cast or _ARITHMETIC.fullmatch(name)),
        unordered=bool(_UNORDERED.fullmatch(name)) and not arguments.get("stable"),
        selects=exact and bool(_EXTREMES.fullmatch(name)) and (len(inputs) == 1 or pointwise),
        kind=kind,
        dense=dense,
        least_size=_least_size(name, arguments),
        cancels=bool(_CANCELLING.fullmatch(name)),
        logarithmic=name == "_ctc_loss",
        recurrence="polynomial" in name,
        transposes=bool(_TRANSPOSING.fullmatch(name)),
        resampling=resampling,
        scattering=scattering,
        summing=bool(kind in ("matmul", "convolution") or scattering or _SUMMING.fullmatch(name))
        and not re.search("attention|dist", name),
        depth=depth,
    )


def argument(op: Any, arguments: dict[str, Any], name: str) -> Any:
    """An argument's value, or its default."""
    defaults = (parameter.default for parameter in private.parameters(op) if parameter.name == name)
    return arguments[name] if name in arguments else next(defaults, None)


def _least_size(name: str, arguments: dict[str, Any]) -> float:
    if name == "histc":
        return max(abs(arguments.get("min", 0)), abs(arguments.get("max", 0)))
    return float(name.endswith("_window"))


@functools.cache
def _split(op: Any) -> tuple[str, str]:
    namespace, _, name = private.op_name(op).partition("::")
    return namespace, name.removesuffix("_").removeprefix("_foreach_")


@functools.cache
def _is_pointwise(namespace: str, name: str) -> bool:
    # In-place and out= overloads often lack the tag that their functional form has.
    packet = getattr(torch.ops.aten, name, None) if namespace in ("aten", "prims") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in ("floor_divide", "ldexp") or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _depths(
    name: str,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    contracts: bool,
    by_axis: bool,
    scattering: bool,
) -> list[float]:
    """Several estimates of the depth. Each is right for some operators and too low for the rest."""
    sizes = sorted((tensor.numel() for tensor in inputs if inexact(tensor.dtype) and tensor.numel()), reverse=True)
    outputs = [result.numel() for result in results if inexact(result.dtype) and result.numel()]
    if not (sizes and outputs):
        return [1]
    if name.endswith("batch_norm") and arguments.get("training") is False:
        return [1]
    first = inputs[0]
    found = [sizes[0] / min(outputs), math.prod(arguments.get("kernel_size") or [1])]
    if isinstance(arguments.get("dim"), int) and first.ndim and not scattering:
        found.append(first.size(arguments["dim"] % first.ndim))
    if "norm" in name:
        found.append(sizes[0] / sizes[-1])
    if contracts and len(sizes) > 1:
        found.append(math.sqrt(sizes[0] * sizes[1] / min(outputs)))
        found += [arguments[key].size(-1) for key in ("mat1", "mat", "batch1") if key in arguments]
    if by_axis:
        found += [max(tensor.shape, default=1) for tensor in (*inputs, *results)]
    if scattering:
        indices = [tensor for tensor in inputs if tensor.dtype in (torch.int64, torch.int32) and tensor.numel()]
        found += [int(index.cpu().unique(return_counts=True)[1].max()) + 1 for index in indices]
    return found
