"""Finds the elements of one call's results that honest implementations may disagree on, and what else they may hold.

Each finder takes a `Call` and yields `Choice`s. The table says which operators have which finder, and under which rule.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opparity._aten.precision import accumulator, differs, inexact
from opparity._cases.case import leaves, substitute

if TYPE_CHECKING:
    from opparity._aten.table import Semantics

Arguments = dict[str, Any]
Results = list[Any]
Masks = Sequence[Tensor | None]
"""One for each result."""
_TERMS_OVER_RESULT = 1024
_LEAST_GROWTH = 4
"""Even an upsampling takes differences, and cubic weights overshoot."""
_LEAST_VARIANCE = 1e-12
"""What the kernel puts in place of a smaller `p * (1 - p)`. The manual does not mention it."""


class Choice(NamedTuple):
    """Other results that a call may have."""

    variants: list[Results]
    bounded: bool = True
    """If not, the variants only show which elements may hold anything at all."""
    complete: bool = True
    """Whether every element that can change does so in some variant."""
    nans: tuple[int, int] | None = None
    """The fewest and the most NaNs that the first result may hold."""


@dataclass(frozen=True)
class Call:
    """One operator call of an exact replay, in float64."""

    semantics: "Semantics"
    arguments: Arguments
    """With the defaults, and without `out=` tensors."""
    results: Results
    dtype: torch.dtype
    """That of its first floating-point result in working precision, or else of its first."""
    returned: bool
    """Whether a result of it is one of the case's outputs."""
    run: Callable[[Arguments], Results]
    """Calls the operator with some arguments replaced."""

    @property
    def first(self) -> Tensor:
        return leaves(self.arguments, Tensor)[0]

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max if inexact(self.dtype) else math.inf

    @functools.cached_property
    def data(self) -> Arguments:
        """The floating-point tensors, apart from masks."""
        tensors = {n: v for n, v in self.arguments.items() if isinstance(v, Tensor) and inexact(v.dtype) and v.numel()}
        return {name: value for name, value in tensors.items() if "mask" not in name and name != "attn_bias"}

    def run_on(self, change: Callable[[Tensor], Tensor]) -> Results:
        return self.run(substitute(self.data, Tensor, change))

    def each(self, test: Callable[..., Tensor], *others: Results) -> Masks:
        """`test` of each result, beside the same result of other runs."""
        return [None if row[0] is None else test(*row) for row in zip(self.results, *others, strict=True)]

    def reached(self, flag: Callable[[Tensor], Tensor]) -> Masks:
        """The elements of the results that depend on the flagged elements of the data."""
        flags = [mask for mask in map(flag, self.data.values()) if mask.any()]
        if not flags or self.semantics.pointwise:
            return [functools.reduce(torch.logical_or, flags)] if flags else []
        probes = [self.run_on(lambda t, v=value: t.masked_fill(flag(t), v)) for value in (0, 1e30, -1e30)]  # type: ignore[misc]
        return self.each(lambda own, *others: torch.stack([differs(own, other) for other in others]).any(0), *probes)

    def holding(self, masks: Masks, value: Callable[[Tensor], Any]) -> Results:
        """The results with `value(result)` where the masks say."""
        results = list(self.results)
        for place, mask in enumerate(masks):
            if mask is not None and (result := results[place]) is not None:
                results[place] = torch.where(mask, torch.as_tensor(value(result)).to(result.dtype), result)
        return results

    def anything(self, masks: Masks) -> Iterator[Choice]:
        if _any(masks):
            pairs = ((math.nan, 0), (1000.0, 1), (-1000.0, 0))
            variants = [self.holding(masks, lambda r, p=pair: p[not inexact(r.dtype)]) for pair in pairs]  # type: ignore[misc]
            yield Choice(variants, bounded=False)

    def one_of(self, masks: Masks, *values: Callable[[Tensor], Any]) -> Iterator[Choice]:
        """For the floating-point results alone."""
        masks = [mask if r is not None and inexact(r.dtype) else None for mask, r in zip(masks, self.results)]  # noqa: B905 (there may be fewer masks)
        if _any(masks):
            yield Choice([self.holding(masks, value) for value in values])


Finder = Callable[[Call], Iterator[Choice]]
NAN, INF, MINUS_INF, ZERO = (lambda _, value=value: value for value in (math.nan, math.inf, -math.inf, 0.0))


def _any(masks: Masks) -> bool:
    return any(mask is not None and mask.any() for mask in masks)


def _overflowed(result: Tensor) -> Tensor:
    return result * math.inf


def _not_finite(values: Tensor) -> Tensor:
    return ~values.isfinite()


def _finite_part(values: Tensor) -> Tensor:
    return values.masked_fill(~values.isfinite(), 0)


def for_each(find: Finder) -> Finder:
    """A pointwise operator's finder, for its `_foreach_` form."""

    def in_lists(call: Call) -> Iterator[Choice]:
        for place, result in enumerate(result for result in call.results if result is not None):
            own = {name: v[place] if isinstance(v, list | tuple) else v for name, v in call.arguments.items()}
            for choice in find(replace(call, arguments=own, results=[result])):
                before, after = call.results[:place], call.results[place + 1 :]
                yield choice._replace(variants=[[*before, *variant, *after] for variant in choice.variants])

    return in_lists


def at_nan(call: Call) -> Iterator[Choice]:
    return call.anything(call.reached(torch.isnan))


def at_first_nan(call: Call) -> Iterator[Choice]:
    return call.anything([call.first.isnan()])


def at_infinity(call: Call) -> Iterator[Choice]:
    return call.anything(call.reached(torch.isinf))


def at_non_finite(call: Call) -> Iterator[Choice]:
    return call.anything(call.reached(_not_finite))


def sorted_nan(call: Call) -> Iterator[Choice]:
    """A row that holds a NaN may come out in any order, but with its own NaNs and values from its own range.

    A composite that sorts, such as nanquantile, may have a rule for NaN of its own.
    """
    if call.returned and (masks := call.reached(torch.isnan)):
        axis, values = call.arguments["dim"], call.results[0]

        def by_row(reduced: Tensor) -> Tensor:
            return reduced if reduced.dim() == values.dim() else reduced.reshape(values.shape)

        # No finite stand-in for a NaN moves an infinity from the end of its row.
        rows = by_row(call.first.isnan().any(axis, keepdim=True)).expand_as(values)
        ends = values.isinf() & rows
        masks = [None if mask is None else mask | ends for mask in masks]
        extremes = [
            sign * (sign * call.first).nan_to_num(-math.inf, infinity, -math.inf).amax(axis, keepdim=True)
            for sign in (1, -1)
            for infinity in (math.inf, -math.inf)
        ]
        present = [by_row(end.where((call.first == end).any(axis, keepdim=True), math.nan)) for end in extremes]
        yield from call.one_of(masks, NAN, *(lambda _, end=end: end for end in present))
        # Nor does one show in the middle of equal numbers, where a NaN may land too.
        counts, length = call.first.isnan().sum(axis), call.first.size(axis) if call.first.ndim else 1
        kept = values.numel() // counts.numel()
        nans = int((counts - (length - kept)).clamp(min=0).sum()), int(counts.clamp(max=kept).sum())
        yield from (choice._replace(nans=nans) for choice in call.one_of([rows], NAN))
        yield from call.anything([None, *masks[1:]])


def nan_in_count(call: Call) -> Iterator[Choice]:
    """A distance subtracts first, so two infinities make a NaN."""
    order = call.arguments.get("p", call.arguments.get("ord"))
    return at_non_finite(call) if isinstance(order, int | float) and order == 0 else iter(())


def several_nans(call: Call) -> Iterator[Choice]:
    """The index of an extreme, in rows that hold more than one NaN."""
    positions, nans = call.results[-1], call.first.isnan()
    if positions is not None and positions.dtype == torch.int64 and nans.sum() > 1:
        several = nans.sum(call.arguments.get("dim")) > 1
        yield from call.anything([*[None] * (len(call.results) - 1), several.reshape(positions.shape)])


def beside_infinity(call: Call) -> Iterator[Choice]:
    return call.anything([call.first.isposinf().any(call.arguments["dim"], keepdim=True)])


def formula_at_infinity(call: Call) -> Iterator[Choice]:
    if _any(masks := call.reached(torch.isinf)):
        assert call.semantics.formula is not None
        documented = call.semantics.formula(*call.arguments.values())
        yield from call.one_of(masks, lambda _: documented)


def root_at_a_negative_end(call: Call) -> Iterator[Choice]:
    """PyTorch takes a power of one half as a square root. At minus infinity and minus zero, C's `pow` differs."""
    base, exponent = call.arguments["self"], call.arguments["exponent"]
    if isinstance(base, Tensor) and base.is_floating_point() and isinstance(exponent, float) and abs(exponent) == 0.5:
        ends = (base == -math.inf) | (call.results[0] == -math.inf)
        yield from call.one_of([ends], lambda _: base.abs() ** exponent)


def floored_quotient(call: Call) -> Iterator[Choice]:
    """Where the quotient is infinite or too small to hold, flooring it differs from Python's floor division."""
    if call.semantics.exact and call.dtype.is_floating_point:
        x, y = (torch.as_tensor(call.arguments[name], dtype=torch.float64) for name in ("self", "other"))
        quotient = (x / y).masked_fill((x / y).abs() < torch.finfo(call.dtype).tiny, 0)
        yield from call.one_of([(quotient == 0) | x.isinf()], lambda _: quotient)


def zero_to_negative_power(call: Call) -> Iterator[Choice]:
    base, exponent = (torch.as_tensor(call.arguments[name]) for name in ("self", "exponent"))
    if not (inexact(base.dtype) or inexact(exponent.dtype)):
        yield from call.anything([(base == 0) & (exponent < 0)])


def overflowing_multiple(call: Call) -> Iterator[Choice]:
    x, y = (call.arguments[name].double() for name in ("self", "other"))
    common = torch.gcd(call.arguments["self"], call.arguments["other"]).double().abs().clamp(min=1)
    return call.anything([(x / common * y).abs() > torch.iinfo(call.dtype).max])


def filled_in_slope(call: Call) -> Iterator[Choice]:
    """PyTorch puts a number where a function has no slope, as at the origin of `atan2`. The formula gives NaN."""
    return call.one_of([call.arguments["mask"]], NAN)


def clamped_probability(call: Call) -> Iterator[Choice]:
    probability = call.arguments["self"]
    return call.anything([probability * (1 - probability) < _LEAST_VARIANCE])


def scaled_causal_mask(call: Call) -> Iterator[Choice]:
    scale = call.arguments.get("scale")
    if call.arguments.get("is_causal") and scale is not None and scale <= 0:
        yield from call.anything(call.each(_not_finite))


def rounded_window(call: Call) -> Iterator[Choice]:
    """Where the windows lie elsewhere once their starts are worked out in float64, any element may be the largest."""
    if call.dtype.itemsize == 2:
        elsewhere, values = call.run({}), call.first
        moved, finite = differs(call.results[1], elsewhere[1]), values[values.isfinite()]
        held = (values[test(values)][:1] for test in (torch.isnan, torch.isposinf, torch.isneginf))
        ends = [*(finite.aminmax() if len(finite) else ()), *torch.cat(list(held))]
        yield from call.one_of([moved], *(lambda _, end=end: end for end in ends))
        for choice in call.anything([None, moved]):
            # A gradient goes to where the other window lies.
            yield Choice([*choice.variants, [call.results[0], elsewhere[1]]], bounded=False)


def early_overflow(call: Call) -> Iterator[Choice]:
    """`sinh` and `cosh` may overflow where `exp` does, and `round` where it scales by its decimals."""
    decimals, size = call.arguments.get("decimals"), call.first.real.double().abs()
    inner = size.exp() if "decimals" not in call.arguments and call.semantics.name != "round" else size
    return call.one_of([inner * 10.0 ** (decimals or 0) > call.largest], _overflowed)


def recurrence_overflow(call: Call) -> Iterator[Choice]:
    near = call.each(lambda result: ~(result.abs() <= call.largest / _TERMS_OVER_RESULT))
    return call.one_of(near, NAN, INF, MINUS_INF)


def non_finite_spread(call: Call) -> Iterator[Choice]:
    """A non-finite operand may spoil its whole image, matrix or row, and an algorithm may skip it where it counts 0."""
    if not all(values.isfinite().all() for values in call.data.values()):
        depends = call.each(lambda own, other: differs(own, other) | ~own.isfinite(), call.run_on(_finite_part))
        yield from call.anything(depends)
        yield from _spoiled(call, _not_finite)


def zero_factor(call: Call) -> Iterator[Choice]:
    """With `alpha=0` a non-finite product may be skipped, or be multiplied by zero."""
    if call.arguments["alpha"] == 0 and not all(values.isfinite().all() for values in call.data.values()):
        yield from call.anything(call.each(lambda _, other: ~other.isfinite(), call.run({"alpha": 1})))


def _spoiled(call: Call, flag: Callable[[Tensor], Tensor]) -> Iterator[Choice]:
    def smeared(values: Tensor) -> Tensor:
        own = call.arguments["dim"] if call.semantics.transforms else range(values.ndim)[call.semantics.mixed_axes]
        return values.masked_fill(flag(values).any(tuple(own), keepdim=True), math.nan)

    return call.one_of(call.each(lambda _, other: ~other.isfinite(), call.run_on(smeared)), NAN, INF, MINUS_INF)


def overflowing_steps(call: Call) -> Iterator[Choice]:
    """Values so near the limit that the sums inside a transform, a factorisation or a resampling may pass it."""
    if inexact(call.dtype):
        bound = torch.finfo(accumulator(call.dtype)).max / max(call.semantics.depth, _LEAST_GROWTH)
        if any((_finite_part(values).abs() > bound).any() for values in call.data.values()):
            yield from _spoiled(call, lambda values: _finite_part(values).abs() > bound)


def overflowing_sum(call: Call, limit: float | None = None) -> Iterator[Choice]:
    """A sum may be an infinity if its terms of that sign alone pass the limit, and NaN if those of both signs do."""
    meaning = call.semantics
    if not (call.data and inexact(call.dtype)) or meaning.exact:
        return
    limit = limit or torch.finfo(call.dtype if meaning.scattering else accumulator(call.dtype)).max
    sizes = sorted((_finite_part(values).abs().max().item() for values in call.data.values()), reverse=True)
    if max(sizes[0], math.prod(sizes[: 2 if meaning.kind else 1])) * meaning.depth <= limit:
        return
    signed, total = call.run_on(_finite_part), call.run_on(lambda values: _finite_part(values).abs().to(values.dtype))
    bound = 2 * limit / (meaning.depth if meaning.averages else 1)
    up, down = (
        call.each(lambda _, s, t, sign=sign: t.abs() + sign * s.real > bound, signed, total) for sign in (1, -1)
    )
    both = call.each(lambda own, u, d: (u & d) | ((u | d) & ~own.isfinite()), list(up), list(down))
    for masks, value in ((up, INF), (down, MINUS_INF), (both, NAN)):
        yield from call.one_of(masks, value)


def overflowing_product(call: Call) -> Iterator[Choice]:
    """A product may overflow if its large factors alone do, and underflow if its small ones do."""
    if call.data and inexact(call.dtype):
        sizes = call.first.abs().nan_to_num(1, 1)
        large, small = (
            call.run({"self": part})[0].abs() for part in (sizes.clamp(min=1), sizes.where(sizes > 0, 1).clamp(max=1))
        )
        up, down = large > call.largest, small < torch.finfo(call.dtype).tiny
        yield from call.one_of([up], _overflowed)
        # Subnormal partial products round either way.
        yield from call.one_of([down], ZERO, lambda result: 2 * result)
        yield from call.one_of([down & (up | ~call.results[0].isfinite())], NAN)


def inner_range(call: Call) -> Iterator[Choice]:
    """Where a fused operator would leave the range by squaring its operands, or by adding products in their dtype."""
    meaning = call.semantics
    if meaning.summing and meaning.kind:
        yield from overflowing_sum(call, call.largest)
    elif not meaning.summing and inexact(call.dtype):
        info, order = torch.finfo(accumulator(call.dtype)), call.arguments.get("p", call.arguments.get("ord"))
        power = abs(order) if isinstance(order, int | float) and 2 < abs(order) < math.inf else 2

        def outside(values: Tensor) -> Tensor:
            size = _finite_part(values).abs()
            return (size**power * meaning.depth > info.max) | ((size > 0) & (size**power < info.tiny))

        yield from call.one_of(call.reached(outside), ZERO, NAN, _overflowed)
