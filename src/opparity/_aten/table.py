"""The one table of what is known about ATen operators: how each rounds, its formula, and what it leaves open.

A row is some patterns of names and what holds for them. An operator has what all its rows say. One that no row names is
taken to round as a library function does, and to leave nothing open.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opparity._aten import formulas, ties, undefined
from opparity._aten.undefined import Arguments, Finder

Ruled = tuple[str, Finder]
"""The id of a rule that may apply to a call, and the function that finds the elements."""
_MOST_STEPS = 4096


@dataclass(frozen=True)
class Semantics:
    name: str = ""
    """Without its namespace, a `_foreach_` before it, or the underscore of an in-place form."""

    # How it rounds.
    exact: bool = False
    """Selects or moves values without rounding them."""
    cast: bool = False
    narrow: bool = False
    """What it selects depends on the bits of its dtype, so it cannot be widened."""
    pointwise: bool = False
    arithmetic: bool = False
    """Is correctly rounded, where a library function is good to a few ulps."""
    kind: str = ""
    """`matmul`, `convolution`, `rnn` or empty: what lower precision can be granted to."""
    dense: bool = False
    """Is accurate relative to a whole row or matrix, and not element by element."""
    least_size: Callable[[Arguments], float] = lambda arguments: 0
    """What a dense operator's terms amount to even where its values are all near zero."""
    cancels: bool = False
    """Takes differences of terms as large as its arguments, with no decomposition to show it."""
    logarithmic: bool = False
    """Takes the logarithm of a sum that may be near 1, with no decomposition to show it."""
    recurrence: bool = False
    """Is a polynomial of exact degree `n`, whose recurrence adds terms of size 1 however small its argument is."""
    resampling: bool = False
    scattering: bool = False
    """Adds into its output, so the output's dtype is the accumulator."""
    summing: bool = False
    averages: bool = False
    """Divides its sum by the number of terms."""
    reduces: bool = False
    """Only adds along axes, so that the drift of adding term by term can be worked out."""
    along_axes: bool = False
    """Takes a step for each element of an axis."""
    depth: float = 1
    """The number of terms behind one element. It comes from the shapes of a call."""
    terms: Callable[[Arguments], float] | None = None
    """The depth of a call, for an operator whose shapes would mislead."""
    formula: Callable[..., torch.Tensor] | None = None
    """The manual's, for the first result, where that rounds worse than eager's kernel."""
    only_formula: bool = False
    """Has no float64 kernel, so its formula stands in for it."""
    accurate: Callable[..., torch.Tensor] | None = None
    """Stands in for a float64 kernel that has fewer right digits than float64 holds."""

    # How far its results can be trusted.
    normalises: bool = False
    """Takes running means or factorises, which honestly turns an infinity into NaN."""
    poles: bool = False
    """Has finite arguments at which its result has no bound, such as a singular matrix."""
    transforms: bool = False
    """Is an FFT, whose error depends on which of several algorithms a library picks."""
    selects: bool = False
    """Picks among the elements of its tensors, so that a tie is a kink."""
    mixed_axes: slice = field(default_factory=lambda: slice(None))
    """The axes of an operand over which an algorithm may spread a NaN."""
    undefined: tuple[Ruled, ...] = ()

    # How to record and replay it.
    allocates: bool = False
    """Returns memory that holds no values yet."""
    reads_values: bool = True
    reads_strides: bool = False
    transposes: bool = False
    """Factorises the transpose of a contiguous matrix, and its recorded backward pass relies on which it was."""
    attends: bool = False
    """Is the softmax of an attention that PyTorch runs unfused."""
    widen: Callable[[Arguments, torch.dtype], Arguments] = lambda arguments, dtype: {}
    """The arguments to change, so that float64 computes what the given dtype did."""
    redefines_gradient: Callable[[Arguments], bool] = lambda arguments: False
    """Whether its gradient is by definition not its derivative."""

    @property
    def fused(self) -> bool:
        """Does several steps, in an order of its own choosing."""
        return not (self.exact or self.pointwise or self.cast)


def _own_limits(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    limits = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
    return {name: limit for name, limit in limits.items() if arguments.get(name) is None}


def _short_series(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """Polygamma takes a step for each unit below zero, except at a pole, where the judge has no opinion."""
    x = arguments["self"]
    return {"self": torch.where(x.double() > -_MOST_STEPS, x, x.floor())} if arguments["n"] > 1 else {}


def _targets(arguments: Arguments) -> float:
    """A likelihood picks one class of each sample."""
    return arguments["target"].numel() if arguments["reduction"] and "grad_output" not in arguments else 1


def _taps(arguments: Arguments) -> float:
    """A weight's gradient sums over every position, and an input's over the channels that it feeds."""
    weight, incoming = arguments["weight"], arguments.get("grad_output")
    each_way = [weight.numel() / max(weight.size(0), 1), weight.numel() / max(weight.size(1), 1) / arguments["groups"]]
    if incoming is None:
        return each_way[arguments["transposed"]]
    return max(*each_way, incoming.numel() / max(incoming.size(1), 1))


def _widest_window(arguments: Arguments) -> float:
    """Adaptive windows overlap, so they may hold several terms even where the result is the larger."""
    counts = arguments["output_size"]
    axes = zip(arguments["self"].shape[-len(counts) :], counts, strict=True)
    # A window is n / count long, and starts at most 1 - gcd / count past an element.
    return math.prod(math.ceil((n + count - math.gcd(n, count)) / count) for n, count in axes if count)


def _copies(arguments: Arguments) -> float:
    """The most copies that padding makes of one element, all of whose gradients are added into it."""
    widths = [max(width, 0) for width in arguments["padding"]]
    return math.prod(1 + before + after for before, after in zip(widths[::2], widths[1::2], strict=True))


def _skips_or_scales_rows(arguments: Arguments) -> bool:
    return arguments.get("padding_idx", -1) not in (-1, None) or bool(arguments.get("scale_grad_by_freq"))


def _row(names: str, *finders: Ruled, **facts: Any) -> tuple[list[str], tuple[Ruled, ...], dict[str, Any]]:
    return names.split(), finders, facts


_SPREAD = ("non-finite-spread", undefined.non_finite_spread)
_SUM_OVERFLOW = ("overflow-order", undefined.overflowing_sum)
_STEP_OVERFLOW = ("overflow-order", undefined.overflowing_steps)
_AT_INFINITY = ("infinite-operand", undefined.formula_at_infinity)
_IMAGE, _MATRIX = slice(1, None), slice(-2, None)

TABLE = (
    # Moving, selecting and making values.
    _row(
        r"""
        clone cat stack index _unsafe_index index_select gather take flip roll repeat tril triu where
        masked_(fill|select|scatter) scatter (_unsafe_|_)?index_put(_impl)? index_(copy|fill) put .*_copy rev
        (slice|select|diagonal|as_strided)_(scatter|backward) constant_pad_nd (reflection|replication)_pad\dd
        embedding im2col pixel_(un)?shuffle channel_shuffle diag_embed block_diag _?upsample_nearest(_exact)?\dd
        fill zero (new_)?(zeros|ones|full)(_like)? scalar_tensor eye neg abs sign sgn copysign conj_physical complex
        relu (threshold|hardtanh|hardshrink)(_backward)? softshrink_backward clamp(_min|_max)? heaviside nan_to_num
        _?unique.* max_unpool\dd floor ceil round trunc frac remainder fmod nextafter frexp
        """,
        exact=True,
    ),
    _row("_to_copy copy to convert_element_type", cast=True, exact=False),
    _row(r"nextafter frexp _?histogram.*", narrow=True),
    _row("(new_)?empty(_like|_strided|_permuted)?", allocates=True),
    _row(".*_like new_.*", reads_values=False),
    _row(".*as_strided.*", reads_strides=True),
    _row("nan_to_num", widen=_own_limits),
    _row(".*_window", least_size=lambda arguments: 1),
    _row(".*embedding.*", redefines_gradient=_skips_or_scales_rows),
    # Extremes and order.
    _row(r"f?(max|min)(imum)? a(max|min) aminmax", exact=True, selects=True),
    _row("clamp(_min|_max)? arg(max|min)", selects=True),
    _row("(arg)?(max|min) (nan)?median", ("nan-order", undefined.several_nans)),
    _row("sort topk kthvalue (nan)?median mode", ("ties", ties.in_rows), exact=True, selects=True),
    _row("sort topk kthvalue", ("nan-order", undefined.sorted_nan)),
    _row("searchsorted bucketize", ("nan-order", undefined.at_nan)),
    _row(r"(adaptive_|fractional_)?max_pool\dd(_with_indices)? _?cum(max|min)(_helper)?", exact=True, selects=True),
    _row(r"(adaptive_|fractional_)?max_pool\dd(_with_indices)? cummax", ("ties", ties.in_windows)),
    _row("cummin", ("ties", functools.partial(ties.in_windows, smallest=True))),
    _row(r"fractional_max_pool\dd", ("fractional-window", undefined.rounded_window), narrow=True),
    # Pointwise functions.
    _row(
        "add r?sub mul div true_divide floor_divide reciprocal sqrt addcmul addcdiv lerp .*_backward", arithmetic=True
    ),
    # PyTorch does not tag these as pointwise.
    _row("floor_divide ldexp polar hardswish log_sigmoid_forward _prelu_kernel", pointwise=True),
    _row("(hardswish|hardsigmoid|elu|leaky_relu|mish|softplus)_backward", pointwise=True),
    _row("lcm", ("integer-overflow", undefined.overflowing_multiple)),
    _row("div floor_divide", ("floored-quotient", undefined.floored_quotient)),
    _row("pow", ("zero-to-negative-power", undefined.zero_to_negative_power)),
    _row("pow", ("infinite-operand", undefined.root_at_a_negative_end)),
    _row("sign sgn heaviside hardshrink softshrink threshold signbit", ("nan-operand", undefined.at_first_nan)),
    _row("copysign hash_tensor", ("nan-operand", undefined.at_nan)),
    _row("multi.*margin_loss.* _prelu_kernel.*", ("nan-operand", undefined.at_non_finite)),
    _row("sinh cosh round", ("early-overflow", undefined.early_overflow)),
    _row(".*bessel.* (special_)?i[01]", ("infinite-operand", undefined.at_infinity)),
    _row(
        ".*polynomial.*",
        ("nan-operand", undefined.at_nan),
        ("early-overflow", undefined.recurrence_overflow),
        recurrence=True,
    ),
    _row(".*gamma.*", poles=True),
    _row("polygamma", widen=_short_series, accurate=formulas.polygamma),
    _row("elu", _AT_INFINITY, formula=formulas.elu),
    _row("elu_backward", formula=formulas.elu_backward),
    _row("celu", _AT_INFINITY, formula=formulas.celu),
    _row("softplus", _AT_INFINITY, formula=formulas.softplus),
    _row("hardswish", _AT_INFINITY, formula=formulas.hardswish),
    _row("mish", _AT_INFINITY, formula=formulas.mish),
    _row("glu_backward_jvp", formula=formulas.glu_backward_jvp),
    _row("log_sigmoid_forward", formula=lambda x: (1 / (1 + (-x).exp())).log()),
    _row("lerp", _AT_INFINITY, formula=lambda start, end, weight: start + weight * (end - start)),
    _row("logaddexp", _AT_INFINITY, formula=lambda x, y: (x.exp() + y.exp()).log()),
    _row("logaddexp2", _AT_INFINITY, formula=lambda x, y: (x.exp2() + y.exp2()).log2()),
    _row("logcumsumexp", formula=lambda x, dim: x.exp().cumsum(dim).log()),
    # Sums and products.
    _row(r"(nan)?sum mean cumsum trace .*avg_pool.* col2im", _SUM_OVERFLOW, summing=True),
    _row("mean .*avg_pool.*", averages=True),
    _row(r"_?adaptive_avg_pool\dd", terms=_widest_window),
    _row("sum mean", reduces=True),
    _row("prod cumprod", ("overflow-order", undefined.overflowing_product)),
    _row(
        r"""
        index_add index_reduce scatter(_add|_reduce)? (_unsafe_|_)?index_put(_impl)? put bincount .*embedding.*backward
        _embedding_bag.* .*max_pool.*backward .*_accumulate
        """,
        _SUM_OVERFLOW,
        scattering=True,
        summing=True,
    ),
    _row(r"(reflection|replication)_pad\dd_backward", _SUM_OVERFLOW, scattering=True, summing=True, terms=_copies),
    _row(r".*mm(_.*)? .*mv v?dot .*linear matmul", _SUM_OVERFLOW, kind="matmul", summing=True),
    _row("_scaled_mm", formula=formulas.scaled_mm, only_formula=True),
    _row("_weight_int8pack_mm", formula=formulas.int8_mm, only_formula=True),
    _row("_weight_int4pack_mm_for_cpu", formula=formulas.int4_mm, only_formula=True),
    _row("_scaled_mm _weight_int[48]pack_mm.*", terms=lambda arguments: arguments["self"].size(-1)),
    _row("fake_quantize.*", pointwise=True, redefines_gradient=lambda arguments: True),
    _row("addmm addmv addbmm baddbmm addr", ("non-finite-spread", undefined.zero_factor)),
    _row(
        r".*convolution.* .*conv(_transpose)?\dd.* conv_tbc",
        _SPREAD,
        _SUM_OVERFLOW,
        kind="convolution",
        summing=True,
        mixed_axes=_IMAGE,
    ),
    _row("_?convolution(_backward)?", terms=_taps),
    _row("_cdist_forward _euclidean_dist", kind="matmul"),
    _row(".*(dist|dist_forward|norm)", ("nan-operand", undefined.nan_in_count)),
    _row(".*(var|std|norm).*", normalises=True),
    _row("native_layer_norm", terms=lambda arguments: math.prod(arguments["normalized_shape"])),
    _row(r"_?[cp]dist.* multi.*margin_loss.* .*ctc_loss.*", along_axes=True),
    _row(".*rnn.* .*lstm.* .*gru.*", kind="rnn", along_axes=True),
    # Softmax, attention and losses.
    _row("_(log_)?softmax", ("infinite-operand", undefined.beside_infinity)),
    _row("_safe_softmax", ("non-finite-spread", undefined.at_nan), attends=True),
    _row(
        ".*attention.*",
        _SPREAD,
        ("causal-scale", undefined.scaled_causal_mask),
        kind="matmul",
        along_axes=True,
        mixed_axes=_MATRIX,
    ),
    _row("nll_loss(2d)?_(forward|backward)", terms=_targets),
    _row("_ctc_loss", logarithmic=True),
    _row("_ctc_loss_backward", cancels=True),
    _row("binary_cross_entropy_backward", ("clamped-probability", undefined.clamped_probability)),
    # Resampling.
    _row(
        r"_?upsample_(?!nearest).* .*grid_sampler.* affine_grid.*",
        _SPREAD,
        _STEP_OVERFLOW,
        resampling=True,
        mixed_axes=_IMAGE,
    ),
    _row(r"affine_grid_generator_backward grid_sampler_\dd_backward _?upsample_bicubic.*_backward", cancels=True),
    # Transforms, factorisations and histograms.
    _row("_fft_.*", _SPREAD, _STEP_OVERFLOW, dense=True, transforms=True, normalises=True),
    _row(
        r"_?linalg_(?!vector_norm|cross).* .*cholesky.* triangular_solve lu_.* geqrf ormqr svd histc",
        _SPREAD,
        _STEP_OVERFLOW,
        dense=True,
        poles=True,
        normalises=True,
        mixed_axes=_MATRIX,
    ),
    _row("_linalg_det _linalg_slogdet _linalg_solve_ex", transposes=True),
    _row("histc", least_size=lambda arguments: max(abs(arguments.get("min", 0)), abs(arguments.get("max", 0)))),
)

BACKWARD_STEPS: dict[tuple[str, str], dict[str, Any]] = {
    ("BinaryCrossEntropyWithLogitsBackward0", "sigmoid"): {"formula": formulas.logistic_slope},
    ("Atan2Backward0", "masked_fill"): {"undefined": (("no-derivative", undefined.filled_in_slope),)},
}
"""What holds for a step of a backward pass that is no single operator, by autograd node and step."""


@functools.cache
def lookup(name: str) -> Semantics:
    """What the rows say of an operator. A later row overrules an earlier one, and their finders add up."""
    found = Semantics(name)
    for patterns, finders, facts in TABLE:
        if any(re.fullmatch(pattern, name) for pattern in patterns):
            found = replace(found, undefined=(*found.undefined, *finders), **facts)
    return found
