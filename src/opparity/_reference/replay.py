"""Runs a tape in float64, on contiguous copies, with or without the jitter that stands in for rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opparity._aten.precision import AllowedPrecision, accumulator, all_finite, inexact, rms, unit, wide
from opparity._aten.undefined import Arguments, Results
from opparity._cases.case import leaves, substitute
from opparity._reference.attention import Scores, Tiling
from opparity._reference.expansions import expansions
from opparity._reference.invoking import invoke, takes_dtype, widened
from opparity._reference.memory import Diverged, Memory
from opparity._reference.noise import Noise, Perturbation, flush, limit
from opparity._reference.tape import Node, Ref, Tape

Evaluate = Callable[[Node, Arguments], Results]
Hook = Callable[[Node, Arguments, Evaluate], Results]
"""Stands around each operator of a replay, and may change its arguments or its results."""
_HALF_SUBNORMAL = 2.0**-25
_BICUBIC = 2


class Replay:
    def __init__(
        self, tape: Tape, style: Perturbation, grants: AllowedPrecision, dtype: torch.dtype | None = None
    ) -> None:
        """With `dtype`, every operator rounds as if it had that dtype."""
        self.memory = Memory(tape)
        self.narrowed = False
        """Whether some operator had no float64 kernel and ran in its own dtype."""
        self._tape, self._style, self._grants, self._dtype = tape, style, grants, dtype
        self._noise, self._tiling, self._scores = Noise(style), Tiling(), Scores()

    def run(self, wanted: Sequence[Ref], hook: Hook | None = None) -> list[torch.Tensor]:
        """The final values of `wanted`."""
        for node, dead in schedule(self._tape, wanted):
            arguments = substitute(node.arguments, Ref, self.memory.read)
            results = hook(node, arguments, self._evaluate) if hook else self._evaluate(node, arguments)
            for ref, values in zip(node.results, results, strict=True):
                if ref is not None and 0 not in ref.shape:
                    computed = not (node.semantics.exact or node.semantics.cast)
                    if self._style.limited:
                        values = limit(values, self._nominal(ref), computed)
                    elif self._style.flushed and computed:
                        values = flush(values, self._nominal(ref))
                    self.memory.write(ref, values)
                elif ref is not None and values is not None and values.numel() and node.semantics.exact:
                    raise Diverged
            for storage in dead:
                self.memory.release(storage)
        return [self.memory.read(ref).contiguous() for ref in wanted]

    def _nominal(self, ref: Ref) -> torch.dtype:
        return self._dtype or ref.dtype

    def _evaluate(self, node: Node, arguments: Arguments) -> Results:
        meaning, style = node.semantics, self._style
        if node.drawn is not None:
            drawn = iter(node.drawn)
            return self._round_results(node, [ref and next(drawn).to(wide(ref.dtype)) for ref in node.results])
        arguments = self._operands(node, arguments)
        if style.inside and (half := self._scores.dtype(node)):
            arguments = arguments | {"self": self._noise.relative(arguments["self"], unit(half))}
        if meaning.exact or not (style.gain or style.limited or style.in_order):
            return self._call(node, arguments)
        if meaning.cast:
            return self._cast(node, arguments)
        results = self._jittered(node, arguments)
        if style.in_order and meaning.reduces:
            results[0] = results[0] + _drift(node, arguments, accumulator(self._working(node))).view_as(results[0])
        if style.in_order and meaning.scattering:
            # The same row may be added over and over, so each step can round the same way.
            results[0] = results[0] * (1 + meaning.depth * unit(torch.float32) / 16)
        if meaning.cancels:
            results = self._with_cancellation(node, arguments, results)
        if (terms := self._tiling.terms(node, arguments)) is not None:
            results[0] = self._noise.absolute(results[0], unit(accumulator(self._working(node))) * terms)
        if style.inside:
            results = self._add_inner_error(node, arguments, results)
        return self._round_results(node, results)

    def _with_cancellation(self, node: Node, arguments: Arguments, results: Results) -> Results:
        """The gradient of a grid is a difference of the sampled values, and any other of the incoming gradient."""
        incoming, *others = leaves(arguments, torch.Tensor)

        def size_of(values: torch.Tensor) -> float:
            return rms(values).sum().item()

        sizes = {0: size_of(incoming)}
        if "grid" in arguments:
            # Cubic weights have slopes of up to 4, and a grid's coordinates span the whole axis.
            of_grid = {1: sizes[0] * size_of(others[0]) * 4 * max(others[0].shape[2:])}
            # Their terms cancel, which those of linear weights do not.
            sizes = sizes | of_grid if arguments.get("interpolation_mode") == _BICUBIC else of_grid
        rounding = math.sqrt(node.semantics.depth) * unit(self._inner(node))
        return [
            self._noise.absolute(values, sizes[place] * rounding) if place in sizes and values is not None else values
            for place, values in enumerate(results)
        ]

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

    def _working(self, node: Node) -> torch.dtype:
        """The coarsest floating dtype among the results."""
        return max((self._nominal(ref) for ref in node.results if ref and inexact(ref.dtype)), key=unit)

    def _inner(self, node: Node) -> torch.dtype:
        """What the steps inside the operator round to."""
        if not self._style.coarse:
            return accumulator(self._working(node))
        operands = (self._nominal(ref) for ref in leaves(node.arguments, Ref) if inexact(ref.dtype))
        return max((self._working(node), *operands), key=unit)

    def _units(self, node: Node, dtype: torch.dtype) -> tuple[float, float]:
        """The error of one rounding, and the further error of accumulating."""
        meaning = node.semantics
        rounding = max(unit(dtype), self._grants.of(node.input_unit))
        adding = rounding if meaning.scattering else min(rounding, unit(torch.float32))
        return rounding, adding * math.sqrt(meaning.depth - 1)

    def _jittered(self, node: Node, arguments: Arguments) -> Results:
        meaning, dtype = node.semantics, self._working(node)
        rounding, adding = self._units(node, dtype)
        granted = self._grants.of(node.input_unit, meaning.kind) if accumulator(dtype) == torch.float32 else 0
        amount = math.hypot(max(rounding, granted), adding)

        def jitter(name: str, values: torch.Tensor) -> torch.Tensor:
            if name == "self" and not inexact(values.dtype) and values.dtype != torch.bool and takes_dtype(node):
                # A reduction converts its input to the result's dtype first, and integers can lose digits there.
                values = values.double()
            if self._style.limited:
                values = limit(values, accumulator(dtype))
            if meaning.recurrence:
                return values if name == "n" else self._noise.absolute(values, 4 * amount * (1 + values.abs()))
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
            dtype = self._inner(node) if self._style.coarse else self._nominal(ref)
            library = (
                3 * unit(accumulator(dtype)) if meaning.pointwise and not (meaning.arithmetic or meaning.cast) else 0
            )
            amount = math.hypot(*self._units(node, dtype), library)
            values = self._noise.relative(values, amount)
            if meaning.recurrence:
                values = self._noise.absolute(values, 4 * amount)
            if meaning.logarithmic:
                values = self._noise.absolute(values, amount)
            if meaning.dense:
                values = self._noise.absolute(values, 2 * amount * _row_size(node, values))
            if meaning.resampling:
                # A coordinate is off by its own rounding, which grows with the length of the axis.
                length = max(max(r.shape[2:], default=1) for r in (ref, *leaves(node.arguments, Ref)))
                shift = 2 * unit(dtype if self._style.coarse else accumulator(dtype)) * length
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
        loses = unit(source.dtype) < unit(target) if inexact(source.dtype) else source.dtype != torch.bool
        return self._round_results(node, results) if loses else results

    def _add_inner_error(self, node: Node, arguments: Arguments, results: Results) -> Results:
        """Only the difference that jitter makes is used, so a wrong decomposition cannot widen the envelope."""
        if node.expansions is None:
            node.expansions = expansions(node, widened(node, arguments), _exactly)
        style = replace(self._style, seed=self._noise.random.getrandbits(31))
        dtype = torch.float32 if self._grants.of(node.input_unit) > unit(torch.float64) else self._inner(node)
        dtype = self._working(node) if style.limited else dtype
        results = list(results)
        for inner in node.expansions:
            if style.limited and inner.as_documented:
                continue
            shaken = Replay(inner.tape, style, AllowedPrecision(), dtype).run(inner.results)
            for place, near, exact in zip(inner.places, shaken, inner.exact, strict=True):
                results[place] = results[place] + torch.where(exact.isfinite(), near - exact, 0)
        return results

    def _call(self, node: Node, arguments: Arguments) -> Results:
        if not node.semantics.narrow:
            try:
                return invoke(node, widened(node, arguments))
            except (RuntimeError, TypeError, AssertionError) as error:
                if isinstance(error, torch.linalg.LinAlgError):
                    raise Diverged from error
        self.narrowed = True
        refs = iter(leaves(node.arguments, Ref))
        try:
            results = invoke(node, substitute(arguments, torch.Tensor, lambda tensor: tensor.to(next(refs).dtype)))
        except Exception as error:
            raise Diverged from error
        return [None if result is None else result.to(wide(result.dtype)) for result in results]


def _exactly(tape: Tape, wanted: Sequence[Ref]) -> list[torch.Tensor]:
    return Replay(tape, Perturbation(), AllowedPrecision()).run(wanted)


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


def _are_finite(results: Results) -> bool:
    return all(all_finite(values) for values in results if _is_inexact(values))


def _is_inexact(values: torch.Tensor | None) -> bool:
    return values is not None and inexact(values.dtype)


def _row_size(node: Node, values: torch.Tensor) -> torch.Tensor:
    axes = tuple(node.arguments["dim"]) if node.semantics.transforms else (-2, -1)
    return rms(values, axes).clamp(min=node.semantics.least_size(node.arguments))


def _drift(node: Node, arguments: Arguments, dtype: torch.dtype) -> torch.Tensor:
    """The error of adding up a reduction's terms one after another."""
    values = next(iter(arguments.values()))
    axes = sorted(
        axis % max(values.ndim, 1) for axis in arguments.get("dim") or arguments.get("dims") or range(values.ndim)
    )
    if values.ndim == 0 or values.numel() == 0 or not values.is_floating_point():
        return torch.zeros(next(ref.shape for ref in node.results if ref))
    rows = values.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)).to(dtype)
    with np.errstate(all="ignore"):
        error = torch.as_tensor(np.cumsum(rows.numpy(), -1)[..., -1]) - rows.double().sum(-1)
    return error.nan_to_num(0, 0, 0) / (rows.size(-1) if node.semantics.averages else 1)
