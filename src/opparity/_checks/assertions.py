"""Mismatches of values, worded for people and as assertions."""

import base64
import cmath
import math
from dataclasses import replace
from typing import Any

import torch

from opparity._cases.case import dtype_name
from opparity._cases.observation import Slot
from opparity._checks.outcome import DROPS_NAN, GIVES_NAN, OUT_OF_RANGE, SINGLE_PRECISION, Mismatch, Numbers
from opparity._checks.sampling import sample_of
from opparity._core.measurements import Sample
from opparity._core.vocabulary import Check
from opparity._judge import tiles
from opparity._judge.comparison import CLIP, Deviation, Statistic, Window
from opparity._judge.diagnosis import by_factor, direction

_SINGLE = torch.finfo(torch.float32)
_ENOUGH_ELEMENTS = 8192
_FORMULAS = {
    "scale": "(errors * expected / unit).sum() / (expected / unit).square().sum()",
    "size": "errors.square().sum().div(unit.isfinite().sum()).sqrt()",
}
_MEAN = "errors.sum() / unit.isfinite().sum()"


def tensor_source(name: str) -> str:
    """How a repro refers to one of the case's tensors."""
    return f"module_state[{name.removeprefix('self.')!r}]" if name.startswith("self.") else name


def source(slot: Slot) -> str:
    if slot.kind == "output":
        return f"result{slot.name}"
    return tensor_source(slot.name) + ("" if slot.kind == "input" else ".grad")


def value_mismatch(check: Check, slot: Slot, deviation: Deviation, basis: str = "") -> Mismatch:
    """`basis` names where the expected value comes from, when that is not the oracle."""
    if deviation.window and not deviation.statistic:
        # The rest of the value was not looked at, so only the one element is counted and plotted.
        index, shape = deviation.window.place(deviation.index), deviation.window.shape
        deviation = replace(deviation, index=index, shape=shape, count=1, elements=())
    d = deviation
    position = f"[{', '.join(map(str, d.index))}]" if d.index else ""
    digits = _digits(d)
    got, expected = _shown(d.got, digits), _shown(d.expected, digits)
    exact = not isinstance(d.expected, float | complex) or not cmath.isfinite(d.expected)
    place = f"{slot} at {position}" if position and slot.kind != "output" else f"{slot}{position}"
    message = f"{place}: got {got}, expected {expected} {basis}".rstrip()
    message += "" if exact else f", allowed error {d.allowed:.2g}"
    message += f" ({d.count} of {math.prod(d.shape)} elements)" if d.count > 1 else ""
    value = f"torch.as_tensor({source(slot)})" if slot.kind == "output" and not d.index else source(slot)
    origins = [
        basis or ("" if exact else "in float64"),
        "" if d.eager is None else f"eager gives {_shown(d.eager, digits)}",
    ]
    origin = f"  # {'; '.join(filter(None, origins))}" if any(origins) else ""
    lines = [f"got = {value}{position}.item()", f"expected = {_number(d.expected)}{origin}"]
    if not exact:
        test = f"abs(got - expected) <= {d.allowed * 1.01:.3g}"
    else:
        test = "got != got" if d.expected != d.expected else "got == expected"
    lines.append(f'assert {test}, f"got {{got}}, expected {{expected}}"')
    sample = sample_of(d)
    manner = _manner(d, sample)
    mismatch = Mismatch(
        check,
        f"{slot.kind} value",
        message + _remark(manner, d),
        tuple(lines),
        small=d.small,
        index=d.index,
        shape=d.shape,
        sample=sample,
        manner=manner,
        expected=(dtype_name(d.dtype), repr(d.expected)) if d.dtype and type(d.expected) in (int, float) else None,
        values=(repr(complex(d.got)), repr(complex(d.expected))),
        slot=slot,
        diagnosis=d.diagnosis,
    )
    return _of_many(mismatch, slot, d, d.statistic) if d.statistic else mismatch


def _of_many(mismatch: Mismatch, slot: Slot, d: Deviation, statistic: Statistic) -> Mismatch:
    """The mismatch, worded and asserted by the statistic that failed. A repro holds a sample if that fails as well."""
    kind, region, value, limit, _ = statistic
    got, expected, units = (each[region].flatten() for each in (*d.elements[:2], statistic.units))
    subscript, count = tiles.shown(region, d.shape), int(units.isfinite().sum())
    picked = _picking(d.window) if d.window else ""
    step = max(len(got) // _ENOUGH_ELEMENTS, 1) | 1
    if abs(_measured(kind, got[::step], expected[::step], units[::step])) < (abs(value) + limit) / 2:
        step = 1
    whole = {"expected": expected.where(units.isfinite(), 0), "unit": units}
    vectors = {key: values[::step].float().numpy().tobytes() for key, values in whole.items()}
    name = {"scale": "relative_bias", "size": "rms_error"}.get(kind, "mean_error")
    proof = (
        f"got = torch.as_tensor({source(slot)}).detach().cpu(){picked}.double(){subscript}.flatten()"
        + (f"[::{step}]" if step > 1 else ""),
        f"# `unit` is each element's {'rounding error' if kind in (*_FORMULAS, 'offset') else 'last place'}.",
        f"errors = ((got - expected) / unit).nan_to_num(0).clamp(-{CLIP}, {CLIP})",
        f"{name} = {_FORMULAS.get(kind, _MEAN)}",
        f'assert abs({name}) <= {limit:.3g}, f"{name} is {{{name}:.3g}}, and rounding explains {limit:.3g}"',
    )
    place = f"{slot} at {subscript}" if subscript and slot.kind != "output" else f"{slot}{subscript}"
    if d.window:
        place = f"a sample of {slot}" + (f", at {subscript} of the sample" if subscript else "")
        mismatch = replace(mismatch, index=d.window.place(d.index), shape=d.window.shape, sample=None)
    return replace(
        mismatch,
        message=f"{place}: over {count} elements, {_in_words(statistic, got, expected, units)}",
        proof=proof,
        excess=abs(value) / limit,
        numbers=tuple(Numbers(key, base64.b64encode(data).decode()) for key, data in vectors.items()),
    )


def _picking(window: Window) -> str:
    """The calls that take a window from the whole value."""
    picks = (f".index_select({axis}, torch.tensor({indices.tolist()}))" for axis, indices in window.indices.items())
    return (".flatten()" if window.flat else "") + "".join(picks)


def _measured(kind: str, got: torch.Tensor, expected: torch.Tensor, unit: torch.Tensor, clip: float = CLIP) -> float:
    """What the repro's formula gives."""
    errors, signal = ((got - expected) / unit).nan_to_num(0).clamp(-clip, clip), (expected / unit).nan_to_num(0)
    if kind == "scale":
        return ((errors * signal).sum() / signal.square().sum()).item()
    count = unit.isfinite().sum()
    return (errors.square().sum().div(count).sqrt() if kind == "size" else errors.sum() / count).item()


def _in_words(statistic: Statistic, got: torch.Tensor, expected: torch.Tensor, units: torch.Tensor) -> str:
    kind, limit = statistic.kind, statistic.limit
    value = _measured(kind, got, expected, units, math.inf)
    if kind == "scale":
        return f"it is {by_factor(value)} on average, and rounding explains {by_factor(limit).partition(' too')[0]}"
    if kind == "size":
        return f"the RMS error is {value:.3g} envelopes, and rounding explains {limit:.2g}"
    if kind == "offset":
        return f"the mean error is {value:.3g} envelopes, and rounding explains {limit:.2g}"
    return f"the mean error is {abs(value):.2f} of the last place; it {direction(statistic)}"


def _remark(manner: str, d: Deviation) -> str:
    """Names a cause. An error far below or above float32's rounding is not put down to it."""
    if manner == OUT_OF_RANGE:
        return "; an intermediate leaves the range"
    if manner == SINGLE_PRECISION and (
        _SINGLE.eps / 1000 < _relative(d) < 4 * _SINGLE.eps or abs(d.got) == _SINGLE.max
    ):
        return "; only as precise as float32"
    return ""


def _relative(d: Deviation) -> float:
    return abs(d.got - d.expected) / (abs(d.expected) or 1e-300)


def _manner(d: Deviation, sample: Sample) -> str:
    if d.out_of_range:
        return OUT_OF_RANGE
    if d.got != d.got or d.expected != d.expected:
        return GIVES_NAN if d.got != d.got else DROPS_NAN
    double = d.dtype in (torch.float64, torch.complex128)
    # Of the worst element too: one that is wholly wrong may still be tiny beside its neighbours.
    close = double and (sample.relative or 1) < 1e-5 and _relative(d) < 1e-5
    saturated = double and abs(d.got) == _SINGLE.max < abs(d.expected)
    return SINGLE_PRECISION if close or saturated else ""


def fact_mismatch(
    check: Check, symptom: str, subject: str, got: Any, expected: Any, read: str, literal: str
) -> Mismatch:
    """For a property, such as a dtype, that `read` gives and that must equal `literal`."""
    proof = (f"got, expected = {read}, {literal}", 'assert got == expected, f"got {got}, expected {expected}"')
    return Mismatch(check, symptom, f"{subject}: got {got}, expected {expected}", proof)


def _digits(d: Deviation) -> int:
    """Enough to show the difference."""
    got, expected = d.got, d.expected
    if isinstance(got, complex):
        real = abs((got - expected).real) > abs((got - expected).imag)
        got, expected = (got.real, expected.real) if real else (got.imag, expected.imag)
    return next((n for n in range(6, 17) if _shown(got, n - 1) != _shown(expected, n - 1)), 17)


def _shown(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else str(value)


def _number(value: Any) -> str:
    if isinstance(value, float | complex) and not cmath.isfinite(value):
        return f'{type(value).__name__}("{value}")'
    return repr(value)
