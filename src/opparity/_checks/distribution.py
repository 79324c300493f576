"""Whether the subject's outputs and gradients have the reference's joint distribution, on the same inputs."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from opparity._cases.observation import Slot
from opparity._checks import repro_helpers, reruns, two_sample
from opparity._checks.outcome import Mismatch
from opparity._checks.reruns import Constant, Reading, Values
from opparity._checks.trial import Trial
from opparity._checks.two_sample import Evidence, Suspicion
from opparity._core.vocabulary import Check

Pair = Callable[[int], Sequence[Values]]
"""Two runs, from a seed of their own and the next."""
Stacks = dict[Reading, torch.Tensor]
_STREAMS = (
    *("sizes", "reference", "subject"),
    *("confirm subject", "confirm reference", "successive subject", "successive reference"),
)
_SLOTS_OF_A_KIND = 4
_ELEMENTS_AT_ONCE = 2**17
_ENOUGH_DRAWS = 256
"""Runs times elements that vary. With fewer, even a gross fault might pass."""
_PEAKS = (repro_helpers.maximum, repro_helpers.minimum, repro_helpers.element, repro_helpers.element_spread)
_SQUARES = (repro_helpers.neighbour_covariance, repro_helpers.neighbour_coupling, repro_helpers.periodicity)


class Statistic(NamedTuple):
    function: Callable[..., torch.Tensor]
    readings: tuple[Reading, ...]
    parameters: tuple[int, ...] = ()

    def of(self, stacks: Stacks) -> torch.Tensor:
        return self.function(*(stacks[reading] for reading in self.readings), *self.parameters)

    def __str__(self) -> str:
        place = "at flat index" if self.function in _PEAKS else "along axis"
        varying = " and ".join(str(reading) for reading in self.readings if reading.kind != "cotangent")
        return f"the {self.function.__name__.replace('_', ' ')} of {varying}" + "".join(
            f" {place} {parameter}" for parameter in self.parameters
        )


class Sampler:
    """Draws from both sides of one trial."""

    def __init__(self, trial: Trial, got: Values, eager: Values) -> None:
        self._trial = trial
        usable = [slot for slot, value in eager.items() if slot in got and got[slot].shape == value.shape]
        usable = [slot for slot in usable if _real(eager[slot]).isfinite().all()]
        self.outputs = [slot for slot in usable if slot.kind == "output"][:_SLOTS_OF_A_KIND]
        self._gradients = [slot for slot in usable if slot.kind == "gradient"][:_SLOTS_OF_A_KIND]
        self._eager = {slot: eager[slot] for slot in (*self.outputs, *self._gradients)}
        constants = {Constant("argument", name): value for name, value in trial.reference.material.values.items()}
        cotangents = trial.reference.cotangents.fresh("cpu")
        constants |= {Constant("cotangent", s.name): cotangents[s] for s in self.outputs if s in cotangents}
        self._constants = {key: v for key, v in constants.items() if v.is_floating_point() and v.numel()}

    @property
    def elements(self) -> int:
        return sum(value.numel() for value in self._eager.values())

    def compare(self) -> tuple[Mismatch | None, bool]:
        """The mismatch if there is one, and whether its absence means anything."""
        statistics = list(self._statistics())
        count = 48 if self._trial.subject.op is None and self.elements <= 4096 else 12
        theirs, varying = self._measure(statistics, self.reference_pair, "reference", count)
        if not theirs.isfinite().all():
            return None, False
        mine, _ = self._measure(statistics, self._subject_pair, "subject", count)
        enough = 2 * count * varying >= _ENOUGH_DRAWS
        # The envelope is dear, and most cases look alike without it.
        for with_envelope in (False, True):
            margins = torch.tensor([self._margin(s, with_envelope) for s in statistics], dtype=torch.float64)
            suspicion = two_sample.screen(mine, theirs, margins)
            if suspicion is None:
                swamped = any(
                    self._error(slot, False, with_envelope) > self._size(slot, False) / 4 for slot in self.outputs
                )
                return None, enough and not swamped
        assert suspicion is not None
        return self._confirm(statistics[suspicion.statistic], suspicion, self._subject_pair, reseeded=True), enough

    def frozen(self, slot: Slot, successive: Pair) -> Mismatch | None:
        """For a subject whose successive draws were identical, which chance alone can bring about."""
        statistic = Statistic(repro_helpers.spread, (slot,))
        margin = self._margin(statistic, True)
        return self._confirm(statistic, Suspicion(0, -1, -margin * 1.5, margin), successive, reseeded=False)

    def _statistics(self) -> Iterator[Statistic]:
        plain = (repro_helpers.root_mean_square, repro_helpers.mean, repro_helpers.mean_magnitude, repro_helpers.spread)
        for slot, value in self._eager.items():
            yield from (
                Statistic(function, (slot,)) for function in (*plain, repro_helpers.maximum, repro_helpers.minimum)
            )
            for function in (repro_helpers.element, repro_helpers.element_spread):
                yield from (Statistic(function, (slot,), (index,)) for index in (0, -1))
            shape = _real(value).shape
            for coupled in (repro_helpers.neighbour_coupling, repro_helpers.neighbour_covariance):
                yield from (Statistic(coupled, (slot,), (axis,)) for axis, size in enumerate(shape) if size > 1)
            yield from [Statistic(repro_helpers.periodicity, (slot,))] * (value.numel() >= 64 and slot.kind == "output")
        for output in self.outputs:
            if not self._eager[output].is_complex():
                yield from self._joint(output)

    def _joint(self, output: Slot) -> Iterator[Statistic]:
        shape, cotangent = self._eager[output].shape, Constant("cotangent", output.name)
        for constant, value in self._constants.items():
            if constant.name in self._trial.case.arguments and value.shape == shape and value.isfinite().all():
                yield Statistic(repro_helpers.mean_product, (output, constant))
        for gradient in self._gradients:
            if _real(self._eager[gradient]).shape == shape:
                yield Statistic(repro_helpers.coupling, (output, gradient))
            leaf = Constant("argument", gradient.name)
            if {cotangent, leaf} <= self._constants.keys() and self._constants[leaf].isfinite().all():
                yield Statistic(repro_helpers.imbalance, (output, cotangent, gradient, leaf))

    def _margin(self, statistic: Statistic, with_envelope: bool) -> float:
        """How far the statistic can move when each value moves by its rounding error."""
        peak = statistic.function in _PEAKS
        readings = statistic.readings * (2 if statistic.function in _SQUARES else 1)
        sizes = [self._size(reading, peak) for reading in readings]
        errors = [self._error(reading, peak, with_envelope) for reading in readings]
        if len(readings) == 1:
            return 2 * errors[0]
        return 4 * sum(sizes[n] * errors[n + 1] + errors[n] * sizes[n + 1] for n in range(0, len(readings), 2))

    def _size(self, reading: Reading, peak: bool) -> float:
        return self._sizes[reading][peak]

    def _error(self, reading: Reading, peak: bool, with_envelope: bool) -> float:
        if isinstance(reading, Constant):
            return 0
        error = reruns.relative_error(self._trial, self._eager[reading]) * self._size(reading, peak)
        # An index has no small errors, and a rare change of it is what the relative error stands for.
        if with_envelope and self._eager[reading].is_floating_point():
            error += _norms(reruns.envelope(self._trial, reading))[peak]
        return error

    @functools.cached_property
    def _sizes(self) -> dict[Reading, tuple[float, float]]:
        """Over a few runs, since one may happen to be all zeros."""
        stacks = self._stack([self.reference_pair(self._seed("sizes", n)) for n in range(2)], list(self._eager))
        values: Stacks = {**stacks, **self._constants}  # type: ignore[dict-item]
        return {reading: _norms(value) for reading, value in values.items()}

    def _measure(self, statistics: list[Statistic], pair: Pair, stream: str, count: int) -> tuple[torch.Tensor, int]:
        """Each statistic on each pair, and the number of elements that were seen to vary."""
        readings = list(dict.fromkeys(reading for statistic in statistics for reading in statistic.readings))
        step, columns = max(1, _ELEMENTS_AT_ONCE // self.elements), []
        varied: dict[Slot, torch.Tensor | bool] = dict.fromkeys(self._eager, False)
        for start in range(0, count, step):
            stacks = self._stack(
                [pair(self._seed(stream, n)) for n in range(start, min(start + step, count))], readings
            )
            columns.append(torch.stack([statistic.of(stacks) for statistic in statistics]))
            varied = {slot: (stacks[slot][:, 0] != stacks[slot][:, 1]).any(0) | seen for slot, seen in varied.items()}
        return torch.cat(columns, 1), sum(int(torch.as_tensor(seen).sum()) for seen in varied.values())

    def _stack(self, pairs: Sequence[Sequence[Values]], readings: Sequence[Reading]) -> Stacks:
        stacks: Stacks = {}
        for reading in readings:
            if isinstance(reading, Constant):
                value = self._constants[reading].double()
                stacks[reading] = value.expand(len(pairs), 2, *value.shape)
                continue
            runs = [run.get(reading) for pair in pairs for run in pair]
            if any(value is None or value.shape != self._eager[reading].shape for value in runs):
                raise Unsteady
            stacks[reading] = _real(torch.stack(runs)).unflatten(0, (len(pairs), 2))  # type: ignore[arg-type]
        return stacks

    def _confirm(self, statistic: Statistic, suspicion: Suspicion, subject: Pair, reseeded: bool) -> Mismatch | None:
        def value(pair: Pair, seed: int) -> float:
            return statistic.of(self._stack([pair(seed)], statistic.readings)).item()

        stream = "confirm" if reseeded else "successive"
        mine, theirs = self._seed(f"{stream} subject", 0), self._seed(f"{stream} reference", 0)
        evidence = two_sample.confirm(
            (
                suspicion.in_subject(value(subject, mine + 2 * n)),
                suspicion.in_reference(value(self.reference_pair, theirs + 2 * n)),
            )
            for n in range(two_sample.MOST_PAIRS if math.isfinite(suspicion.margin) else 0)
        )
        return evidence and _mismatch(self._trial, statistic, suspicion, evidence, mine, reseeded)

    def _seed(self, stream: str, pair: int) -> int:
        """The CPU generator reads only 32 bits, so each stream gets a range of its own within them."""
        base = int.from_bytes(hashlib.blake2b(str(self._trial.case.seed).encode(), digest_size=3).digest())
        return base * 128 + _STREAMS.index(stream) * 2 * two_sample.MOST_PAIRS + 2 * pair

    def _subject_pair(self, seed: int) -> list[Values]:
        return [reruns.again(self._trial, seed + offset) for offset in (0, 1)]

    def reference_pair(self, seed: int) -> list[Values]:
        try:
            return [reruns.values_of(self._trial.live.run(seed + offset)) for offset in (0, 1)]
        except Exception as error:
            raise Unsteady from error


class Unsteady(Exception):
    """The draws decide the shape of a value, whether it exists, or whether the reference raises."""


def _real(values: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(values) if values.is_complex() else values).double()


def _norms(values: torch.Tensor) -> tuple[float, float]:
    """The root mean square and the peak."""
    values = values.double()
    return values.square().mean().sqrt().item(), values.abs().max().item()


def _mismatch(
    trial: Trial, statistic: Statistic, suspicion: Suspicion, evidence: Evidence, seed: int, reseeded: bool
) -> Mismatch:
    limit = suspicion.sign * (suspicion.threshold + suspicion.margin)
    side, within = ("above", "<=") if suspicion.sign > 0 else ("below", ">=")
    counts = f"in {evidence.subject} of {evidence.samples} pairs of runs, against {evidence.reference} in the reference"
    joint = statistic.function in (repro_helpers.coupling, repro_helpers.imbalance)
    symptom = "frozen draws" if not reseeded else "backward draws" if joint else "distribution"
    heading = {
        "frozen draws": "successive calls repeat their draws",
        "backward draws": "the gradient does not go with the output's draws as in the reference",
        "distribution": "the distribution is not the reference's",
    }[symptom]
    arguments = ", ".join(["*runs", *map(str, statistic.parameters)])
    second_seed = [f"    torch.manual_seed({seed + 1} + 2 * pair)"] * reseeded
    proof = (
        *reruns.call_source(trial, statistic.readings),
        *reruns.function_source(statistic.function),
        "got = 0",
        f"for pair in range({evidence.samples}):",
        f"    torch.manual_seed({seed} + 2 * pair)",
        "    first = [value.clone() for value in call_again()]",
        *second_seed,
        "    runs = [torch.stack(values).cpu()[None] for values in zip(first, call_again())]",
        "    runs = [(torch.view_as_real(values) if values.is_complex() else values).double() for values in runs]",
        f"    got += not {statistic.function.__name__}({arguments}).item() {within} {limit!r}",
        f"assert got <= {(evidence.subject + evidence.reference) // 2}, "
        f'f"{{got}} of {evidence.samples} pairs are {side} the limit; in the reference {evidence.reference} are"',
    )
    message = f"{heading}: {statistic} is {side} {limit:.4g} {counts}"
    return Mismatch(Check.RNG, symptom, message, proof, reruns.SETUP)
