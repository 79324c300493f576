"""Runs a tape in float64, on contiguous copies, with or without the jitter that stands in for rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opparity._aten.precision import (
    TF32_UNIT,
    AllowedPrecision,
    accumulator,
    all_finite,
    inexact,
    is_float8,
    rms,
    to_digits,
    unit,
    wide,
)
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import leaves, substitute
from opparity._core.errors import out_of_memory
from opparity._reference import algorithms, offload, scalars
from opparity._reference.attention import Scores, Tiling
from opparity._reference.expansions import expansions
from opparity._reference.invoking import invoke, takes_dtype, widened
from opparity._reference.memory import Diverged, Memory
from opparity._reference.noise import Noise, Perturbation, flush, limit
from opparity._reference.tape import Node, Ref, Tape

Evaluate = Callable[[Node, Arguments], Results]
Hook = Callable[[Node, Arguments, Evaluate], Results]
"""Stands around each operator of a replay, and may change its arguments or its results."""
_WORTH_ADOPTING = 2**16
_HALF_SUBNORMAL = 2.0**-25
_SINGLE = unit(torch.float32)
_INNER_SHARE = 0.5
"""Of a half-precision rounding, for each step inside a kernel. Only the worst honest kernel rounds them all."""
_FOLDED = ("weight", "bias", "running_mean")
"""A norm may fold these into one scale and one shift, and round those."""
_ADDING_SHARE = 0.5
"""With this share of √depth roundings, jitter errs as much as adding the terms one by one."""


class Replay:
    def __init__(
        self,
        tape: Tape,
        style: Perturbation,
        grants: AllowedPrecision,
        dtype: torch.dtype | None = None,
        notes_finite: bool = False,
    ) -> None:
        """With `dtype`, every operator rounds as if it had that dtype.

        An exact replay that `notes_finite` spares the jittered ones a second call of each operator.
        """
        self.memory = Memory(tape)
        self.narrowed = False
        """Whether some operator had no float64 kernel and ran in its own dtype."""
        self._tape, self._style, self._grants, self._dtype = tape, style, grants, dtype
        self._noise, self._tiling, self._scores = Noise(style), Tiling(), Scores()
        self._signs = scalars.signs(style.seed)
        self._notes_finite = notes_finite
        self._rounded: dict[int, float] = {}
        """By storage, the unit that its values have been rounded to, where that is coarser than its dtype's."""

    def run(self, wanted: Sequence[Ref], hook: Hook | None = None) -> list[torch.Tensor]:
        """The final values of `wanted`."""
        for node, dead in schedule(self._tape, wanted):
            moves = node.semantics.exact and any(ref and is_float8(ref.dtype) for ref in node.results)
            arguments = substitute(node.arguments, Ref, self.memory.read if moves else self._operand)
            results = hook(node, arguments, self._evaluate) if hook else self._evaluate(node, arguments)
            self._note_rounding(node)
            write = self.memory.adopt if hook is None and _are_new(node, arguments, results) else self.memory.write
            for ref, values in zip(node.results, results, strict=True):
                if ref is not None and 0 not in ref.shape:
                    computed = not (node.semantics.exact or node.semantics.cast)
                    if self._style.limited:
                        values = limit(values, self._nominal(ref), computed)
                    elif self._style.flushed and computed:
                        values = flush(values, self._nominal(ref))
                    write(ref, values)
                elif ref is not None and values is not None and values.numel() and node.semantics.exact:
                    raise Diverged
            for storage in dead:
                self.memory.release(storage)
        return [self.memory.read(ref).contiguous() for ref in wanted]

    def _operand(self, ref: Ref) -> torch.Tensor:
        """Float8 is rounded when it is used. So only an element beside a step can flip, and a result stays exact."""
        values = self.memory.read(ref)
        return values.to(ref.dtype).double() if is_float8(ref.dtype) else values

    def _nominal(self, ref: Ref) -> torch.dtype:
        return self._dtype or ref.dtype

    def _unit_of(self, ref: Ref) -> float:
        """How coarsely these values are rounded already. Rounding them so again changes nothing."""
        if self._dtype:
            return math.inf
        return max(unit(ref.dtype), self._rounded.get(ref.storage, 0)) if inexact(ref.dtype) else 0

    def _note_rounding(self, node: Node) -> None:
        meaning = node.semantics
        if not (self._grants.working or self._grants.everywhere):
            return
        found = self._grants.of(node.input_unit)
        if meaning.exact or meaning.cast:
            sources = [self._unit_of(ref) for ref in leaves(node.arguments, Ref) if inexact(ref.dtype)]
            found = min(sources, default=0)
        self._rounded |= {ref.storage: found for ref in node.results if ref}

    def _evaluate(self, node: Node, arguments: Arguments) -> Results:
        meaning, style = node.semantics, self._style
        if node.drawn is not None:
            drawn = iter(node.drawn)
            return self._round_results(node, [ref and next(drawn).to(wide(ref.dtype)) for ref in node.results])
        arguments = self._operands(node, arguments)
        if style.stepwise and meaning.name == "div" and not meaning.exact and "other" in arguments:
            arguments = arguments | {"other": self._divisor(node, arguments["other"])}
        if style.scalars:
            arguments = scalars.moved(arguments, style.scalars, self._signs)
        if style.inside and (half := self._scores.dtype(node)):
            arguments = arguments | {"self": self._round(arguments["self"], unit(half), _INNER_SHARE)}
            return [self._round(self._computed(node, arguments)[0], unit(half), _INNER_SHARE)]
        if meaning.exact or not (style.gain or style.limited or style.in_order or style.stepwise):
            results = self._call(node, arguments)
            if self._notes_finite and not meaning.exact:
                node.finite = _are_finite(results)
            return results
        return self._cast(node, arguments) if meaning.cast else self._computed(node, arguments)

    def _computed(self, node: Node, arguments: Arguments) -> Results:
        meaning, style, wide_unit = node.semantics, self._style, unit(accumulator(self._working(node)))
        if style.inside and node.expansions is None:
            node.expansions = expansions(node, widened(node, arguments), _exactly)
        results = self._jittered(node, arguments)
        if style.in_order and meaning.reduces:
            drift = algorithms.drift(node, arguments, accumulator(self._working(node)))
            results[0] = results[0] + drift.view_as(results[0])
        if style.in_order and meaning.scattering:
            # The same row may be added over and over, so each step can round the same way.
            results[0] = results[0] * (1 + meaning.depth * _SINGLE / 16)
        if meaning.cancels:
            results = self._with_absolute(results, algorithms.cancelling(node, arguments), self._inner_unit(node))
        stored = unit(self._scores.latest) if self._scores.latest else 0
        if (error := self._tiling.error(node, arguments, wide_unit, stored)) is not None:
            results[0] = self._noise.absolute(results[0], error)
        if style.inside and style.gain and meaning.kind == "convolution":
            sizes = algorithms.transformed(arguments, results, self._inner_unit(node), self._working(node))
            results = self._with_absolute(results, sizes, 1)
        if style.inside:
            results = self._add_inner_error(node, results)
        return self._round_results(node, results)

    def _with_absolute(self, results: Results, sizes: algorithms.Sizes, rounding: float) -> Results:
        return [
            self._noise.absolute(values, sizes[place] * rounding) if place in sizes and values is not None else values
            for place, values in enumerate(results)
        ]

    def _round(self, values: torch.Tensor, rounding: float, share: float = 1) -> torch.Tensor:
        """Jitter, or in a stepwise run the rounding itself. `share` scales the jitter."""
        if self._style.stepwise and rounding > _SINGLE and values.is_floating_point():
            return to_digits(values, rounding / 2, True) if rounding == TF32_UNIT else to_digits(values, rounding)
        return self._noise.relative(values, rounding * share)

    def _operands(self, node: Node, arguments: Arguments) -> Arguments:
        """A pointwise operator converts its operands to one dtype, and integers can lose digits there."""
        dtype = node.operand_dtype
        if dtype is None or not inexact(dtype):
            return arguments
        # An operand that has this dtype already may leave its range only in the replays that look for that.
        converts = any(ref.dtype != dtype for ref in leaves(node.arguments, Ref) if ref.dtype != torch.bool)
        alone = not any(inexact(tensor.dtype) for tensor in leaves(arguments, torch.Tensor))

        def convert(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and not inexact(value.dtype):
                if value.dtype == torch.bool and (node.semantics.exact or not alone):
                    return value
                value = value.double()
            if self._style.stepwise and not is_tensor and math.isfinite(value):
                return self._round(torch.tensor(value, dtype=torch.float64), self._rounding(node, dtype)).item()
            if not self._style.rounded or self._dtype:
                return value
            if is_tensor:
                rounded = value.to(dtype if value.is_complex() else dtype.to_real()).to(value.dtype)
                return rounded if converts else rounded.where(rounded.isfinite() & (rounded != 0), value)
            return torch.tensor(value, dtype=torch.float64).to(dtype.to_real()).item()

        operands = {name: value for name, value in arguments.items() if name not in node.written or name == "self"}
        if node.written == ("self",) and not inexact(getattr(arguments["self"], "dtype", dtype)):
            return arguments
        return arguments | substitute(operands, (torch.Tensor, float), convert)

    def _divisor(self, node: Node, divisor: Any) -> Any:
        """A compiler divides by an exact constant by multiplying with its reciprocal, which is rounded."""
        exact = isinstance(divisor, int | float) and divisor == node.arguments["other"]
        if not (exact and divisor and math.isfinite(divisor) and math.isfinite(1 / divisor)):
            return divisor
        reciprocal = torch.tensor(1 / divisor, dtype=torch.float64)
        return 1 / self._round(reciprocal, self._rounding(node, self._working(node))).item()

    def _working(self, node: Node) -> torch.dtype:
        """The coarsest floating dtype among the results."""
        return max((self._nominal(ref) for ref in node.results if ref and inexact(ref.dtype)), key=unit)

    def _rounding(self, node: Node, dtype: torch.dtype) -> float:
        """The error of one rounding of the operator's result."""
        dtype = self._dtype or dtype
        return max(_SINGLE if is_float8(dtype) else unit(dtype), self._grants.of(node.input_unit))

    def _inner_unit(self, node: Node) -> float:
        """What the steps inside the operator round to. Most kernels widen half precision, and a plain replay does."""
        working = self._working(node)
        if not self._style.inside or self._style.limited or self._style.in_order:
            return unit(accumulator(working))
        rounding = self._rounding(node, working)
        return rounding if self._style.stepwise or self._dtype or rounding <= _SINGLE else rounding * _INNER_SHARE

    def _adding(self, node: Node, rounding: float) -> float:
        """The further error of accumulating."""
        each = rounding if node.semantics.scattering else min(rounding, _SINGLE)
        if self._grants.accumulation and node.semantics.kind == "matmul" and self._working(node) == torch.float16:
            each = self._grants.accumulation
        return each * _ADDING_SHARE * math.sqrt(node.semantics.depth - 1)

    def _jittered(self, node: Node, arguments: Arguments) -> Results:
        """The results for operands that are off as far as a stable algorithm may take them to be."""
        meaning, dtype = node.semantics, self._working(node)
        rounding = self._rounding(node, dtype)
        granted = self._grants.of(node.input_unit, meaning.kind) if accumulator(dtype) == torch.float32 else 0
        # Without a decomposition, the operands stand for the steps inside: products, partial sums, a scaled argument.
        opaque = not (node.expansions or (meaning.pointwise and (meaning.arithmetic or self._dtype)))
        inner = self._inner_unit(node) if opaque and not self._style.stepwise else unit(accumulator(dtype))
        amount = math.hypot(rounding if meaning.dense or meaning.recurrence else inner, self._adding(node, rounding))
        refs = iter(leaves(node.arguments, Ref))

        def jitter(name: str, values: torch.Tensor) -> torch.Tensor:
            ref = next(refs)
            if name == "self" and not inexact(values.dtype) and values.dtype != torch.bool and takes_dtype(node):
                # A reduction converts its input to the result's dtype first, and integers can lose digits there.
                values = values.double()
            if self._style.limited:
                values = limit(values, accumulator(dtype))
            if meaning.recurrence:
                return values if name == "n" else self._noise.absolute(values, 4 * amount * (1 + values.abs()))
            if inexact(ref.dtype) and unit(self._nominal(ref)) < unit(dtype) and node.backward and meaning.fused:
                return self._noise.relative(values, unit(ref.dtype))
            converted = max(rounding, granted)
            if converted > max(_SINGLE, self._unit_of(ref)):
                values = self._round(values, converted)
            if meaning.normalises and name in _FOLDED and self._style.gain:
                values = self._noise.relative(values, self._inner_unit(node))
            if name == "key" and inner > _SINGLE and values.numel():
                # Each score may be rounded to half precision, which moves it as a factor on its key would.
                values = values * self._noise.absolute(torch.ones_like(values[..., :1]), 1.5 * inner)
            values = self._noise.relative(values, amount)
            if meaning.dense and inexact(values.dtype):
                return self._noise.absolute(values, amount * _row_size(node, values))
            return self._noise.absolute(values, 2 * rounding) if name == "grid" else values

        shaken = {name: substitute(v, torch.Tensor, lambda t, n=name: jitter(n, t)) for name, v in arguments.items()}  # type: ignore[misc]
        results = self._call(node, shaken)
        if node.finite and _are_finite(results):
            return results
        plain = self._call(node, arguments)
        node.finite = _are_finite(plain)
        # An exact argument at the edge of a domain, as in acos(1), gives no licence for NaN.
        return [
            torch.where(near.isfinite() & exact.isfinite(), near, exact) if _is_inexact(exact) else near
            for near, exact in zip(results, plain, strict=True)
        ]

    def _round_results(self, node: Node, results: Results) -> Results:
        meaning = node.semantics

        def round_one(ref: Ref, values: torch.Tensor) -> torch.Tensor:
            dtype = self._nominal(ref)
            # What a half-precision kernel saves in float32, such as a row's log-sum-exp, has to stay that precise.
            rounding = self._rounding(node, dtype) if dtype == self._working(node) else unit(dtype)
            library = (
                3 * unit(accumulator(dtype)) if meaning.pointwise and not (meaning.arithmetic or meaning.cast) else 0
            )
            amount = math.hypot(rounding, self._adding(node, rounding), library)
            values = self._round(values, rounding) if self._style.stepwise else self._noise.relative(values, amount)
            if meaning.recurrence:
                values = self._noise.absolute(values, 4 * amount)
            if meaning.logarithmic:
                values = self._noise.absolute(values, amount)
            if meaning.dense:
                values = self._noise.absolute(values, 2 * amount * _row_size(node, values))
            if meaning.resampling:
                # A coordinate is off by its own rounding, which grows with the length of the axis.
                length = max(max(r.shape[2:], default=1) for r in (ref, *leaves(node.arguments, Ref)))
                in_half = "grid" in node.arguments and not node.expansions
                shift = 2 * (self._inner_unit(node) if in_half else unit(accumulator(dtype))) * length
                values = self._noise.absolute(values, shift * rms(values, tuple(range(2, values.ndim))))
            return self._noise.absolute(values, _HALF_SUBNORMAL * (values != 0)) if dtype == torch.float16 else values

        pairs = zip(node.results, results, strict=True)
        return [round_one(ref, values) if ref and _is_inexact(values) else values for ref, values in pairs]

    def _cast(self, node: Node, arguments: Arguments) -> Results:
        source = node.arguments.get("src") or leaves(node.arguments, Ref)[0]
        results = self._call(node, arguments)
        if not isinstance(source, Ref) or self._dtype:
            return results
        target = self._working(node)
        loses = self._unit_of(source) < unit(target) if inexact(source.dtype) else source.dtype != torch.bool
        return self._round_results(node, results) if loses else results

    def _add_inner_error(self, node: Node, results: Results) -> Results:
        """Only the difference that jitter makes is used, so a wrong decomposition cannot widen the envelope."""
        style = replace(self._style, seed=self._noise.random.getrandbits(31))
        dtype = self._working(node) if style.limited else accumulator(self._working(node))
        grants = AllowedPrecision(everywhere=self._inner_unit(node))
        results = list(results)
        for inner in node.expansions:
            if style.limited and inner.as_documented:
                continue
            shaken = Replay(inner.tape, style, grants, dtype).run(inner.results)
            for place, near, exact in zip(inner.places, shaken, inner.exact, strict=True):
                results[place] = results[place] + torch.where(exact.isfinite(), near - exact, 0)
        return results

    def _call(self, node: Node, arguments: Arguments) -> Results:
        if not node.semantics.narrow:
            try:
                return offload.computed(node, widened(node, arguments))
            except (torch.linalg.LinAlgError, IndexError) as error:
                # Jitter can make a matrix singular, or move a computed index past the end.
                raise Diverged from error
            except (RuntimeError, TypeError, AssertionError) as error:
                if out_of_memory(error):
                    raise MemoryError from error
        self.narrowed = True
        refs = iter(leaves(node.arguments, Ref))
        try:
            results = invoke(node, substitute(arguments, torch.Tensor, lambda tensor: tensor.to(next(refs).dtype)))
        except Exception as error:
            raise Diverged from error
        return [None if result is None else result.to(wide(result.dtype)) for result in results]


def _exactly(tape: Tape, wanted: Sequence[Ref]) -> list[torch.Tensor]:
    return Replay(tape, Perturbation(), AllowedPrecision(), notes_finite=True).run(wanted)


def schedule(tape: Tape, wanted: Sequence[Ref]) -> list[tuple[Node, set[int]]]:
    """The nodes that `wanted` depends on, each with the storages that nothing needs after it."""
    live = {ref.storage for ref in wanted}
    schedule = []
    for node in reversed(tape.nodes):
        made = {ref.storage for ref in node.results if ref}
        if made & live:
            used = made | {ref.storage for ref in leaves(node.arguments, Ref)}
            schedule.append((node, used - live))
            live |= used
    return schedule[::-1]


def _are_new(node: Node, arguments: Arguments, results: Results) -> bool:
    """Whether the operator has one large result, in memory of its own."""
    if len(node.results) != 1 or node.drawn is not None or results[0] is None or results[0].numel() < _WORTH_ADOPTING:
        return False
    storage = results[0].untyped_storage()
    return all(storage is not tensor.untyped_storage() for tensor in leaves(arguments, torch.Tensor))


def _are_finite(results: Results) -> bool:
    return all(all_finite(values) for values in results if _is_inexact(values))


def _is_inexact(values: torch.Tensor | None) -> bool:
    return values is not None and inexact(values.dtype)


def _row_size(node: Node, values: torch.Tensor) -> torch.Tensor:
    axes = tuple(node.arguments["dim"]) if node.semantics.transforms else (-2, -1)
    return rms(values, axes).clamp(min=node.semantics.least_size(node.arguments))
