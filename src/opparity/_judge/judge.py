"""The verdict on one value. `docs/judge.md` gives the reasoning."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from opparity._aten.precision import inexact, unit
from opparity._cases.observation import Slot, identical
from opparity._core.settings import Settings
from opparity._judge.comparison import LIBRARY_UNITS, Comparison, Deviation, compared, distance_of
from opparity._judge.diagnosis import diagnose
from opparity._judge.distribution import Errors
from opparity._judge.evidence import FEWEST, Evidence, Tier
from opparity._judge.excuses import Excusing, outright
from opparity._judge.rules import RULES

Part = Literal["whole", "sample", "furthest"]
"""What is being judged: all of a value, a sample, or elements that were picked for their distance from eager's."""
_OTHER_LIBRARY = 1e-9
"""How closely NumPy and SciPy, which have errors of their own, are expected to agree with PyTorch."""
_BEYOND_DOUBT = 100
"""A quarter of the elements this many times too far off need no more reruns."""
_BLACK_BOX_MARGIN = 2
_SPARE = 1.25
"""A resolution leaves room for the reruns that a failure would go on to make."""


@dataclass(frozen=True)
class Verdict:
    deviation: Deviation | None = None
    doubt: str | None = None
    """The rule by which neither a pass nor a failure would mean anything."""
    difference: tuple[str, Deviation] | None = None
    """The rule by which PyTorch leaves some elements open, and the one that differs most."""
    judged: int = 0
    unjudged: int = 0
    """The elements that are open, or whose rounding error is as large as they are."""
    resolution: float | None = None
    note: str | None = None
    leans: bool = False
    """Its elements are too few to show a bias, and more draws might."""


def judge(
    slot: Slot,
    got: torch.Tensor,
    eager: torch.Tensor | None,
    evidence: Evidence,
    settings: Settings,
    measure: bool = False,
    opinion: torch.Tensor | None = None,
    part: Part = "whole",
) -> Verdict:
    """Judges one of the subject's values, and asks the evidence only for what that needs.

    `eager` is None when it is eager itself that is being judged. `measure` works out the resolution of an output
    that passes, and the diagnosis of any value that fails. `opinion` replaces the oracle's value with another
    library's, and keeps its envelope.
    """
    agrees = eager is not None and identical(got, eager)
    resolve = measure and slot.kind == "output"
    if got.numel() == 0 or (agrees and not (resolve and inexact(got.dtype))):
        return Verdict(judged=got.numel())
    exact = evidence.values.get(slot)
    if exact is None or exact.shape != got.shape:
        return Verdict(judged=got.numel()) if agrees else Verdict(doubt="other-course")
    expected = exact if opinion is None else opinion.where(opinion.isfinite() & exact.isfinite(), exact)
    c = compared(got, expected, eager, lambda: evidence.facts(slot))
    if opinion is not None and inexact(got.dtype):
        c = replace(c, slack=c.slack + _error_of_other_library(opinion, evidence))
    if settings.rtol is not None or settings.atol is not None:
        return _by_tolerance(c, settings.rtol or 0, settings.atol or 0)
    verdict = _by_envelope(slot, c, evidence, resolve, part != "furthest")
    if verdict.deviation and measure:
        diagnosis = diagnose(slot, c, verdict.deviation, evidence, whole=part == "whole")
        verdict = Verdict(replace(verdict.deviation, diagnosis=diagnosis))
    if not (verdict.deviation or verdict.doubt) and _leans(c):
        verdict = replace(verdict, leans=True)
    if evidence.weakness and not agrees:
        return replace(verdict, note=f"a weaker judge was used, because the reference {evidence.weakness}")
    return verdict


def _error_of_other_library(opinion: torch.Tensor, evidence: Evidence) -> torch.Tensor:
    """A one-line formula may cancel where PyTorch's does not."""
    size = opinion.abs().nan_to_num(0, 0, 0)
    inputs = map(evidence.input, evidence.inputs)
    operands = max((v.abs().max().item() for v in inputs if inexact(v.dtype) and v.numel()), default=0)
    return (_OTHER_LIBRARY * (size + size.mean()) + LIBRARY_UNITS * unit(torch.float64) * operands).nan_to_num(0, 0, 0)


def _by_tolerance(c: Comparison, rtol: float, atol: float) -> Verdict:
    if not inexact(c.dtype):
        return Verdict(c.deviation(c.error > 0, c.slack), judged=c.got.numel())
    allowed = atol + rtol * c.expected.abs().nan_to_num(0, 0, 0)
    wrong = c.error > allowed
    for other in (c.expected.to(c.dtype).to(c.got.dtype), c.eager):
        if other is not None:
            wrong &= distance_of(c.got, other, c.dtype, False) > allowed
    return Verdict(c.deviation(wrong, allowed), judged=c.got.numel(), resolution=c.resolution(allowed))


def _by_envelope(slot: Slot, c: Comparison, evidence: Evidence, resolve: bool, fair: bool) -> Verdict:
    """Only a `fair` choice of elements says how the errors are distributed."""
    tested = fair and _tests_distribution(slot, c)
    suspect = tested and (c.error > c.shared_slack).any() and Errors(c).worst() is not None
    if not (resolve or suspect) and (c.error <= c.slack).all():
        return Verdict(judged=c.got.numel())
    least = None if resolve else _least_spread(slot, c, evidence, bool(suspect))
    spread = _spread(slot, c, evidence) if least is None else least
    allowed = c.allowed(spread)
    unjudged, verdict = c.swamped(allowed), Verdict()
    excusing = None if (c.error <= allowed).all() else Excusing(slot, c, spread, evidence)
    if excusing and (deviation := c.deviation(excusing.left, allowed, excusing.scale)):
        return Verdict(replace(deviation, out_of_range=excusing.out_of_range))
    if suspect and least is None and (deviation := _by_distribution(slot, c, evidence, spread, excusing)):
        return Verdict(deviation)
    if resolve:
        verdict = Verdict(resolution=_resolution(slot, c, evidence))
    if excusing:
        for rule, covered in reversed(excusing.used.items()):
            unjudged |= covered
            if not RULES[rule].open:
                verdict = replace(verdict, doubt=rule)
            elif deviation := c.deviation(covered, allowed):
                verdict = replace(verdict, difference=(rule, deviation))
    elif resolve and not (c.eager_within(spread).all() or c.eager_within(evidence.spread(slot, "thorough")).all()):
        verdict = replace(verdict, note="eager itself is further from float64 than rounding explains")
    # Zeros that both sides have, as after a ReLU, say nothing of the rest.
    telling = unjudged | (c.expected != 0) | (c.got != 0) if inexact(c.dtype) else torch.ones_like(unjudged)
    return replace(verdict, judged=int((telling & ~unjudged).sum()), unjudged=int(unjudged.sum()))


def _tests_distribution(slot: Slot, c: Comparison) -> bool:
    """Eager on trial is the measure of how PyTorch rounds, and a second derivative's insides are not on the tape."""
    return c.eager is not None and slot.kind != "second" and Errors.apply_to(c.dtype, c.got.numel())


def _leans(c: Comparison) -> bool:
    few = c.eager is not None and c.got.numel() < FEWEST and Errors.apply_to(c.dtype, FEWEST)
    return few and bool((c.error > c.shared_slack + 2 * c.eager_error).any())


def _margin(slot: Slot, errors: Errors, evidence: Evidence) -> float | None:
    """How much wider the limits on a distribution must be, or None if the envelope is too rough for any."""
    facts = evidence.facts(slot)
    if facts.poles or (not errors.narrow and (facts.transforms or facts.reads_numbers)):
        return None
    return _BLACK_BOX_MARGIN if evidence.weakness else 1


def _by_distribution(
    slot: Slot, c: Comparison, evidence: Evidence, spread: torch.Tensor, excusing: Excusing | None
) -> Deviation | None:
    """Elements that a rule may have moved are left out, except those just outside the envelope."""
    if (margin := _margin(slot, first := Errors(c, spread), evidence)) is None or first.worst(margin=margin) is None:
        return None
    if (scatter := evidence.scatter(slot, "thorough")) is None:
        return None
    excused = [covered for rule, covered in excusing.used.items() if rule != "near-miss"] if excusing else []
    masks = [torch.zeros_like(first.usable), *excused, *(excuse.touched for excuse in evidence.excuses(slot))]
    errors = Errors(c, spread := evidence.spread(slot, "thorough"), torch.stack(masks).any(0))
    found = errors.worst(scatter, margin=margin)
    return found and errors.deviation(found.statistic)


def _resolution(slot: Slot, c: Comparison, evidence: Evidence) -> float | None:
    """The smallest error in proportion to every element that would have failed."""
    if not inexact(c.dtype):
        return None
    tier: Tier = "with_internals"
    spread = evidence.spread(slot, tier)
    found = [c.resolution(outright(c, spread, evidence.facts(slot)) + c.error)]
    if _tests_distribution(slot, c) and (margin := _margin(slot, errors := Errors(c, spread), evidence)):
        scatter = evidence.scatter(slot, tier)
        found.append(scatter and (bias := errors.resolution(scatter)) and bias * margin)
    # The envelope of a single element is a rough estimate, and that of the median among many is not.
    spare = _SPARE + c.got.numel() ** -0.5
    return min((each * spare for each in found if each is not None), default=None)


def _least_spread(slot: Slot, c: Comparison, evidence: Evidence, suspect: bool) -> torch.Tensor | None:
    """A lower bound on the envelope with which the value passes every test already."""
    for spread in evidence.least_spreads(slot):
        if (c.error <= c.allowed(spread)).all() and not (suspect and Errors(c, spread).worst()):
            return spread
    return None


def _spread(slot: Slot, c: Comparison, evidence: Evidence) -> torch.Tensor:
    """The cheapest envelope that settles the matter."""
    if (c.error <= c.allowed(quick := evidence.spread(slot, "quick"))).all():
        return quick
    rough = evidence.spread(slot, "with_internals")
    far_outside = c.error > _BEYOND_DOUBT * c.allowed(rough)
    # Beside a singular matrix a sign is a coin toss, which a few reruns may all lose.
    beyond_doubt = far_outside.double().mean() >= 0.25 and not evidence.facts(slot).poles
    # So is a near tie, on which a few indices may hang, or a few values in half precision.
    if far_outside.sum() < FEWEST and (not inexact(c.dtype) or c.dtype.itemsize < torch.float32.itemsize):
        beyond_doubt = False
    return rough if beyond_doubt else evidence.spread(slot, "thorough")
