"""The verdict on one value. `docs/judge.md` gives the reasoning."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from opparity._aten.precision import AllowedPrecision, accumulator, inexact, unit, wide
from opparity._cases.observation import Experiment, Observation, Slot, as_tensor, identical
from opparity._cases.values import extreme
from opparity._core.settings import Settings
from opparity._judge.comparison import (
    LIBRARY_UNITS,
    WIDTH,
    Comparison,
    Deviation,
    deviation_of,
    distance_of,
    is_swamped,
    resolution_of,
    slack_of,
)
from opparity._reference.doubts import EMPTY_ROW, FLUSHED
from opparity._reference.envelope import Envelope
from opparity._reference.noise import rms
from opparity._reference.oracles import Oracle, oracle_for
from opparity._reference.python_numbers import in_single_precision

SWAMPED = "rounding error is as large as the result"
_OTHER_LIBRARY = 1e-9
"""How closely NumPy and SciPy, which have errors of their own, are expected to agree with PyTorch."""
_BEYOND_DOUBT = 100
"""A quarter of the elements this many times too far off need no more reruns."""
_MARGIN, _ISOLATED = 2, 2
_BLIND_MARGIN = 16
"""For steps that jitter cannot reach: arithmetic in Python, the passes of an FFT, and a kernel's insides in eager.

When eager is not on trial, its own error stands for those insides.
"""
_LONG = 256
"""Below this depth the envelope covers even a sum that drifts."""


@dataclass(frozen=True)
class Verdict:
    deviation: Deviation | None = None
    doubt: str | None = None
    """Why neither a pass nor a failure would mean anything."""
    resolution: float | None = None
    note: str | None = None


class Judge:
    """Judges the values of one case. The oracle and the envelope are worked out only when a value needs them."""

    def __init__(
        self,
        experiment: Experiment,
        eager: Observation | None,
        inputs: dict[str, torch.Tensor],
        settings: Settings,
        grants: AllowedPrecision,
        seed: int,
    ) -> None:
        """`eager` is None when it is eager itself that is being judged."""
        self._experiment, self._eager, self._inputs = experiment, eager, inputs
        self._settings, self._grants, self._seed = settings, grants, seed
        self._envelopes: dict[Slot | str, Envelope] = {}

    @cached_property
    def oracle(self) -> Oracle:
        return oracle_for(self._experiment, self._grants)

    def envelope(self, slot: Slot) -> Envelope:
        """One for all the values of a kind, except that few inputs are written."""
        group = slot if slot.kind == "input" else slot.kind
        if group not in self._envelopes:
            slots = [other for other in self.oracle.values if group in (other, other.kind)]
            self._envelopes[group] = Envelope(self.oracle, slots, self._seed)
        return self._envelopes[group]

    def estimates(self, slot: Slot, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], bool]:
        """All of the envelope that a verdict on this value may read, by attribute, and whether a rerun diverged.

        An estimate is left out, or zero, where it cannot matter.
        """
        envelope = self.envelope(slot)
        found = {"first": envelope.first[slot], "rough": envelope.rough[slot], "full": envelope.full[slot]}
        # A verdict reads `diverged` before it asks for the reruns below, which would add to it.
        diverged, slack = envelope.diverged, slack_of(self.oracle.values[slot], dtype)
        found["range_error"] = envelope.range_error[slot].where(envelope.range_error[slot] > slack, 0)
        if self.oracle.audit.depth > _LONG:
            found["drift"] = envelope.drift[slot]
        envelope.diverged = diverged
        return found, diverged

    @cached_property
    def extreme_inputs(self) -> bool:
        return any(extreme(values) for values in self._inputs.values())

    def compare(
        self, slot: Slot, got: torch.Tensor, measure: bool = False, expected: torch.Tensor | None = None
    ) -> Verdict:
        """`expected` replaces the oracle's value with a second opinion, and keeps its envelope."""
        eager = None if self._eager is None else as_tensor(self._eager.get(slot))
        agrees = eager is not None and identical(got, eager)
        if got.numel() == 0 or (agrees and not (measure and inexact(got.dtype))):
            return Verdict()
        exact = self.oracle.values.get(slot)
        if exact is None or exact.shape != got.shape:
            return Verdict(doubt=None if agrees else "rounding decides the shape of the result")
        comparison = self._comparison(
            slot,
            got,
            exact if expected is None else expected.where(expected.isfinite() & exact.isfinite(), exact),
            eager,
        )
        if expected is not None and inexact(got.dtype):
            size = expected.abs().nan_to_num(0, 0, 0)
            # A one-line formula may cancel where PyTorch's does not.
            operands = max(
                (v.abs().max().item() for v in self._inputs.values() if inexact(v.dtype) and v.numel()), default=0
            )
            theirs = _OTHER_LIBRARY * (size + size.mean()) + LIBRARY_UNITS * unit(torch.float64) * operands
            comparison = replace(comparison, slack=comparison.slack + theirs.nan_to_num(0, 0, 0))
        if self._settings.rtol is not None or self._settings.atol is not None:
            return self._by_tolerance(comparison)
        verdict = self._by_envelope(slot, comparison, measure)
        if self.oracle.weakness and not agrees:
            return replace(verdict, note=f"a weaker judge was used, because the reference {self.oracle.weakness}")
        return verdict

    def _comparison(
        self, slot: Slot, got: torch.Tensor, expected: torch.Tensor, eager: torch.Tensor | None
    ) -> Comparison:
        dtype = got.dtype
        got, expected = got.to(wide(dtype)), expected.to(wide(dtype))
        eager = None if eager is None else eager.to(wide(dtype))
        loose = self.oracle.accumulates or dtype.is_complex
        error = distance_of(got, expected, dtype, loose)
        eager_error = torch.zeros_like(error)
        if eager is not None:
            error = error.masked_fill((got == eager) | ((got != got) & (eager != eager)), 0)
            if not (self.oracle.normalises or dtype.is_complex):
                error = error.masked_fill((got != got) & expected.isinf() & (eager == expected), torch.inf)
            eager_error = distance_of(eager, expected, dtype, loose)
        if slot.kind in ("gradient", "second"):
            # There is no derivative at an infinite input or of an infinite size, only conventions.
            error = error.masked_fill(~(expected.isfinite() & self._inputs[slot.name].isfinite()), 0)
        return Comparison(got, expected, eager, dtype, error, eager_error, slack_of(expected, dtype))

    def _by_tolerance(self, comparison: Comparison) -> Verdict:
        c, settings = comparison, self._settings
        if not inexact(c.dtype):
            return Verdict(deviation_of(c, c.error > 0, c.slack))
        allowed = (settings.atol or 0) + (settings.rtol or 0) * c.expected.abs().nan_to_num(0, 0, 0)
        wrong = c.error > allowed
        for other in (c.expected.to(c.dtype).to(c.got.dtype), c.eager):
            if other is not None:
                wrong &= distance_of(c.got, other, c.dtype, False) > allowed
        return Verdict(deviation_of(c, wrong, allowed), resolution=resolution_of(c, allowed, 0.5))

    def _by_envelope(self, slot: Slot, comparison: Comparison, measure: bool) -> Verdict:
        c = comparison
        close = bool((c.error <= c.slack).all())
        if close and not measure:
            return Verdict()
        spread = self._spread(slot, c)
        allowed = c.allowed(spread)
        wrong = ~(c.error <= allowed)
        if wrong.any():
            return self._blame(slot, c, wrong, spread)
        if not close and is_swamped(c, allowed):
            return Verdict(doubt=SWAMPED)
        eager_is_off = measure and c.eager_exceeds(spread) and c.eager_exceeds(self.envelope(slot).full[slot])
        note = "eager itself is further from float64 than rounding explains" if eager_is_off else None
        return Verdict(resolution=resolution_of(c, allowed, 0.5) if measure else None, note=note)

    def _spread(self, slot: Slot, c: Comparison) -> torch.Tensor:
        """The cheapest envelope that settles the matter."""
        envelope = self.envelope(slot)
        if (c.error <= c.allowed(envelope.first[slot])).all():
            return envelope.first[slot]
        far_outside = c.error > _BEYOND_DOUBT * c.allowed(envelope.rough[slot])
        # Beside a singular matrix a sign is a coin toss, which a few reruns may all lose.
        beyond_doubt = far_outside.double().mean() >= 0.25 and not self.oracle.audit.poles
        return envelope.rough[slot] if beyond_doubt else envelope.full[slot]

    def _blame(self, slot: Slot, c: Comparison, wrong: torch.Tensor, spread: torch.Tensor) -> Verdict:
        """Rule out everything that is not the subject's fault."""
        audit, envelope, allowed = self.oracle.audit, self.envelope(slot), c.allowed(spread)
        if doubt := audit.doubt or self._derivative_doubt(slot):
            return Verdict(doubt=doubt)
        if audit.window_ties and self._another_winner_explains(slot, c, allowed):
            return Verdict(doubt="PyTorch does not define which of a window's tied elements is picked")
        if audit.empty_rows and not (wrong := wrong & ~c.got.isnan()).any():
            return Verdict(doubt=EMPTY_ROW)
        if envelope.diverged:
            return Verdict(doubt="rounding decides the course of the computation")
        if audit.subnormals and (envelope.range_error[slot] > c.slack)[wrong].all():
            return Verdict(doubt=FLUSHED)
        # Where the result itself is close to overflow, any other order of the same steps may cross the line.
        near_limit = inexact(c.dtype) and bool((c.expected.abs() > torch.finfo(c.dtype).max / 64)[wrong].all())
        if c.eager is None or near_limit or c.eager_exceeds(spread):
            wrong &= ~((envelope.range_error[slot] > c.slack) | audit.squares_out_of_range)
        if inexact(c.dtype):
            wrong &= ~self._without_authority(c, allowed)
        # Beside a pole the error has no bound, so an envelope that is as large as the result is no bound either.
        at_pole = c.got.isinf() | audit.poles
        if wrong.any() and inexact(c.dtype) and (at_pole & (allowed > 1 + c.expected.abs() / 2))[wrong].all():
            return Verdict(doubt="rounding may land on a pole or a singular matrix")
        if wrong.any() and inexact(c.dtype) and (allowed > torch.finfo(c.dtype).max)[wrong].all():
            return Verdict(doubt="rounding alone may carry the result out of range")
        if not wrong.any():
            return Verdict(doubt="an intermediate overflows or underflows, in eager too")
        if c.eager is not None and not (wrong := wrong & c.eager_within(spread)).any():
            # A kernel that reads out of bounds gives other garbage each time, so a subject that calls it differs too.
            return Verdict(doubt="eager is wrong at the same elements, so the subject may only share its fault")
        in_half = c.eager is None and inexact(c.dtype) and self._has_half_precision(c)
        if in_half and (c.error <= allowed + c.allowed(envelope.coarse[slot]))[wrong].all():
            return Verdict(doubt="PyTorch's kernel may round every step to half precision, which explains the error")
        if audit.depth > _LONG and (c.error <= allowed + 4 * envelope.drift[slot])[wrong].all():
            return Verdict(doubt="a long sum drifts no further than adding its terms in order would")
        if self.oracle.reads_numbers and (c.error <= allowed + WIDTH * self._python_rounding(slot, c))[wrong].all():
            return Verdict(
                doubt="a graph may do the reference's Python arithmetic in float32, which explains the error"
            )
        deviation = deviation_of(c, wrong, allowed, self._scale(slot, c))
        assert deviation is not None
        if self._recording_differs(slot, c, wrong, allowed) or (slot.kind == "second" and deviation.small):
            return Verdict(doubt="PyTorch takes another path while it is being recorded")
        dividend = audit.dividend_roundings.get(slot, audit.dividend_rounding)
        if deviation.small and (c.error <= allowed + dividend)[wrong].all():
            return Verdict(doubt="the manual's formula for a remainder rounds at the size of the dividend")
        # Over a sweep, some element is bound to fall in the tail. A fault that is this close shows in many.
        isolated = deviation.count <= max(_ISOLATED, wrong.numel() / 100)
        blind = c.eager is None or self.oracle.reads_numbers or audit.transforms
        margin = _BLIND_MARGIN if deviation.small and blind else _MARGIN
        if (deviation.small or isolated) and inexact(c.dtype) and (c.error <= margin * allowed)[wrong].all():
            return Verdict(doubt="a small error lies just outside the envelope, which is only an estimate")
        if self.extreme_inputs and inexact(c.dtype) and self._finite_inputs:
            explained = (envelope.range_error[slot] > c.slack) | audit.squares_out_of_range
            deviation = replace(deviation, out_of_range=bool(explained[wrong].all()))
        return Verdict(deviation)

    def _python_rounding(self, slot: Slot, c: Comparison) -> torch.Tensor | float:
        if c.eager is None or not inexact(c.dtype):
            return 0
        rounded = as_tensor(self._in_single_precision.get(slot))
        if rounded is None or rounded.shape != c.eager.shape:
            return 0
        return (rounded.to(c.eager.dtype) - c.eager).abs().nan_to_num(0, 0, 0)

    @cached_property
    def _in_single_precision(self) -> Observation:
        return in_single_precision(self._experiment)

    def _another_winner_explains(self, slot: Slot, c: Comparison, allowed: torch.Tensor) -> bool:
        if slot.kind not in ("gradient", "second"):
            return c.dtype == torch.int64 and any(inexact(values.dtype) for values in self._inputs.values())
        return not self.oracle.audit.only_selects or bool((c.got - c.expected).sum().abs() <= allowed.sum())

    def _has_half_precision(self, c: Comparison) -> bool:
        dtypes = (c.dtype, *(values.dtype for values in self._inputs.values()))
        return any(inexact(dtype) and accumulator(dtype) != dtype for dtype in dtypes)

    @cached_property
    def _finite_inputs(self) -> bool:
        return all(values.isfinite().all() for values in self._inputs.values())

    def _without_authority(self, c: Comparison, allowed: torch.Tensor) -> torch.Tensor:
        """The elements of which the oracle cannot say what they should be."""
        # From finite inputs, a NaN may only mean that float64 overflowed as well, and an infinity that it hit a pole.
        unsure = c.expected.isnan() & (self._finite_inputs and self.extreme_inputs)
        unsure |= ~c.expected.isfinite() & (self._finite_inputs and self.oracle.audit.poles)
        if c.eager is not None:
            return unsure
        # With eager on trial, the oracle is the same code in a wider type. That does not say where a narrower kernel
        # should make a NaN, nor whether a result that overflows anyway should be one.
        size = c.expected.abs()
        at_the_limit = (size > 0.98 * torch.finfo(c.dtype).max) & (size.isfinite() | self._finite_inputs)
        unsure |= ~c.got.isfinite() & (at_the_limit | ((allowed > size) & self.extreme_inputs))
        return unsure | (c.expected.isnan() & (not any(values.isnan().any() for values in self._inputs.values())))

    def _scale(self, slot: Slot, c: Comparison) -> float:
        """A zero in a spectrum is a difference of the whole row, and one in a second derivative of the first."""
        first = [v for key, v in self.oracle.values.items() if key.kind == "gradient" and slot.kind == "second"]
        related = first + [c.expected] * (c.dtype.is_complex or self.oracle.audit.transforms)
        return max((rms(values, tuple(range(values.ndim))).sum().item() for values in related), default=0)

    def _recording_differs(self, slot: Slot, c: Comparison, wrong: torch.Tensor, allowed: torch.Tensor) -> bool:
        """Some operators check for a dispatch mode. A plain float64 run then sides with the subject."""
        plain, recorded = self.oracle.unrecorded.get(slot), self.oracle.values[slot]
        if plain is None or plain.shape != recorded.shape or plain.dtype != recorded.dtype:
            return False
        sides = (distance_of(c.got, plain, c.dtype, False) <= allowed) & (
            distance_of(recorded, plain, c.dtype, False) > allowed
        )
        return bool(sides[wrong].all())

    def _derivative_doubt(self, slot: Slot) -> str | None:
        if slot.kind not in ("gradient", "second"):
            return None
        if self.oracle.audit.ties:
            return "the gradient may go to any of several tied elements"
        outputs = (value for key, value in self.oracle.values.items() if key.kind == "output")
        if any(values.isnan().any() for values in self._inputs.values()) or not all(
            v.isfinite().all() for v in outputs
        ):
            return "there is no derivative where the inputs or outputs are not finite"
        return None
