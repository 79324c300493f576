"""Judges the parts of two models, and gives up the links that turn out to pair values which need not be equal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from opparity._aten.precision import unit
from opparity._cases.case import Backward
from opparity._cases.observation import identical
from opparity._checks import subject as subjects
from opparity._checks.outcome import Outcome
from opparity._core.settings import Settings
from opparity._core.vocabulary import Check, Precision, Status
from opparity._locate.pairs.aligning import Links, by_likeness
from opparity._locate.pairs.matching import Matcher
from opparity._locate.pairs.parts import HALF, Call, Part, parts_of
from opparity._locate.pairs.weights import Weights
from opparity._pipeline.context import Request, RunContext
from opparity._pipeline.sources import Source

_CLOSER = 4
"""A link is given up for a part that is then this many times closer to the reference, and passes."""
_NO_WORSE = 1.05
_SIMILAR = 0.1
_MOST_STEPS_BACK = 16
_HALF_ROUNDINGS = 8
_FORWARD, _BOTH = frozenset({Check.FORWARD}), frozenset({Check.FORWARD, Check.GRADIENT})
_ENTANGLED = "its gradient could not be told from that of the parts before it"


@dataclass(frozen=True)
class Verdict:
    part: Part
    outcome: Outcome
    source: Source | None = None
    context: RunContext | None = None
    """What a failure's repro is written from."""


class PartJudge:
    def __init__(self, matcher: Matcher, links: Links, outputs: Links, settings: Settings) -> None:
        self._matcher, self._outputs, self.links = matcher, outputs, dict(links)
        self.weights = Weights(matcher.subject, matcher.reference)
        self.without_effect: list[Part] = []
        """Those that differ grossly, in a way that reaches no output."""
        self.settings = replace(settings, target="eager", target_options={}, device="cpu")
        self._verdicts: dict[tuple[object, ...], Verdict] = {}

    def parts(self) -> list[Part]:
        return parts_of(self._matcher, self.weights, self.links, self._outputs)

    def forward(self) -> list[Verdict]:
        for part in self._failing():
            self.links |= self._inner_links(part)
        while self._give_up_a_link():
            pass
        return [self._judged(part) for part in self.parts()]

    def backward(self, verdicts: list[Verdict]) -> list[Verdict]:
        """A part that is wrong forward is not also judged backward."""
        faulty = {verdict.part.value for verdict in verdicts if verdict.outcome.failure}
        found = []
        for verdict in verdicts:
            part = verdict.part
            if verdict.outcome.status is Status.PASS and part.value in self._matcher.reference.graph.tracked:
                wider = self._from_shared_inputs(part, faulty)
                doubt = Outcome(Status.INCONCLUSIVE, judged=_FORWARD, reason=_ENTANGLED, doubted=_BOTH - _FORWARD)
                verdict = replace(self._judged(wider, True), part=part) if wider else Verdict(part, doubt)
                faulty |= {part.value} if verdict.outcome.failure else set()
            found.append(verdict)
        return found

    def _failing(self) -> list[Part]:
        return [verdict.part for verdict in map(self._judged, self.parts()) if verdict.outcome.failure]

    def _inner_links(self, part: Part) -> Links:
        """Values inside a failing part that still resemble each other, and tell two faults apart."""
        made = self._matcher.subject.graph.run(part.ours, part.given)
        inside = {value for node in part.theirs for value in node.makes} - {part.value}
        returned = {self._matcher.reference.origin(value) for _, value in self._matcher.reference.graph.returns}
        alike = by_likeness(self._matcher, {v: t for v, t in made.items() if v not in self.links}, _SIMILAR)
        return {
            value: link
            for value, link in alike.items()
            if link.value in inside & returned or link.value in part.their_inputs
        }

    def _without(self, part: Part, dropped: set[int]) -> Part:
        links = {value: link for value, link in self.links.items() if value not in dropped}
        return Part(self._matcher, self.weights, links, part.ends, part.is_output)

    def _give_up_a_link(self) -> bool:
        parts, failing = [self._judged(part).part for part in self.parts()], self._failing()
        for part in reversed(failing):
            for dropped in self._suspects(part, parts):
                readers = [other for other in parts if not dropped.isdisjoint(other.fed)]
                pairs = [(reader, self._without(reader, dropped)) for reader in readers]
                if pairs and all(self._is_no_worse(*pair) for pair in pairs):
                    if dropped == set(part.ends) and part.error > _SIMILAR and all(_is_unchanged(*p) for p in pairs):
                        self.without_effect.append(part)
                    self.links = {value: link for value, link in self.links.items() if value not in dropped}
                    return True
        return False

    def _suspects(self, part: Part, parts: list[Part]) -> Iterator[set[int]]:
        """Its own link, and those of the inputs without which it comes much closer."""
        if not part.is_output:
            yield set(part.ends)
        for earlier in parts:
            if earlier.error and not earlier.ends.keys().isdisjoint(part.fed):
                wider = self._without(part, set(earlier.ends))
                if wider.error * _CLOSER < part.error:
                    yield set(earlier.ends)

    def _is_no_worse(self, before: Part, after: Part) -> bool:
        if _is_unchanged(before, after):
            return True
        return after.error <= _NO_WORSE * before.error and self._judged(after).outcome.status is Status.PASS

    def _from_shared_inputs(self, part: Part, faulty: set[int]) -> Part | None:
        """Gradients can be compared only between values that both sides start from. None if a fault lies between."""
        dropped: set[int] = set()
        for _ in range(_MOST_STEPS_BACK):
            if not (lone := part.unshared_inputs):
                return part
            if (latest := max(lone)) in faulty:
                return None
            dropped |= {value for value, link in self.links.items() if link.value == latest}
            part = self._without(part, dropped)
        return None

    def _judged(self, part: Part, gradients: bool = False) -> Verdict:
        key = *part.key, gradients
        if key not in self._verdicts:
            same = part.is_same and not (gradients and _gradients_differ(part.call(True)))
            passed = Outcome(Status.PASS, hash(key), _BOTH if gradients else _FORWARD)
            self._verdicts[key] = Verdict(part, passed) if same else self._by_the_judge(part, gradients)
        return self._verdicts[key]

    def _by_the_judge(self, part: Part, gradients: bool) -> Verdict:
        source, context, outcome = judged(part.call(gradients), self._granting(part), gradients)
        rounding = max(part.subject.rounding, part.reference.rounding)
        if outcome.failure and rounding >= unit(torch.float16) and part.error <= _HALF_ROUNDINGS * rounding:
            # Both sides are code that can run in float32, where a wrong formula is far plainer than in half precision.
            wide = judged(part.call(gradients).widened(), self.settings, gradients)[2]
            outcome = wide if wide.status is Status.PASS else outcome
        return Verdict(part, outcome, source, context) if outcome.failure else Verdict(part, outcome)

    def _granting(self, part: Part) -> Settings:
        """A subject that computes in half precision may round so, whatever its reference does."""
        side, settings = self._matcher.subject, self.settings
        made = (side.values.get(value) for node in part.ours for value in node.makes)
        dtypes = {t.dtype for t in made if isinstance(t, torch.Tensor)} & HALF
        if settings.precision or not dtypes or side.rounding <= self._matcher.reference.rounding:
            return settings
        return replace(settings, precision=Precision(str(max(dtypes, key=unit)).removeprefix("torch.")))


def judged(call: Call, settings: Settings, gradients: bool = False) -> tuple[Source, RunContext, Outcome]:
    """As `check` would judge it. That is in this process, where both models have run already."""
    subject = subjects.for_inputs(call.subject, call.tensors, {}, call.reference, settings.seed)
    assert subject.case is not None
    source, context = Source(live=subject), RunContext(settings)
    case = replace(subject.case, backward=Backward() if gradients else None)
    (outcome,) = context.evaluate(Request(source, _BOTH if gradients else _FORWARD, (case,)))
    return source, context, replace(outcome, notes=())


def _is_unchanged(before: Part, after: Part) -> bool:
    return identical(before.got, after.got)


def _gradients_differ(call: Call) -> bool:
    leaves, found = [tensor for tensor in call.tensors if tensor.requires_grad], list[list[Any]]()
    with torch.enable_grad():
        for function in (call.subject, call.reference):
            result = function(*call.tensors)
            if not (leaves and result.requires_grad):
                found.append([None] * len(leaves))
                continue
            weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.dtype)
            try:
                found.append(list(torch.autograd.grad(result, leaves, weights, allow_unused=True)))
            except Exception:
                return True
    pairs = zip(*found, strict=True)
    return not all(
        ours is theirs if ours is None or theirs is None else identical(ours, theirs) for ours, theirs in pairs
    )
