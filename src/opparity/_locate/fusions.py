"""Searches for the smallest subgraphs that fail although each of their operators passes alone."""

import math
from collections.abc import Iterator, Sequence

from opparity._checks.outcome import Failure, Outcome
from opparity._core.vocabulary import Status
from opparity._locate import parts
from opparity._locate.calls import CallJudge
from opparity._locate.parts import Part
from opparity._locate.trace import Operation, Trace
from opparity._pipeline.sources import Source

_MOST_SEARCHES = 6
_WINDOW, _OVERLAP = 24, 4
"""Of operators. Few enough that half precision does not swamp the result."""
_AT_ONCE = 8


class SubgraphSearch:
    def __init__(self, trace: Trace, judge: CallJudge) -> None:
        self._trace, self._judge = trace, judge
        self._judged: dict[Part, Outcome] = {}
        self.found: list[dict[Part, Failure]] = []
        """Each fault, with every place where the same subgraph fails."""
        self.notes: list[str] = []
        self.counted: list[Outcome] = []
        """The outcomes that the totals must hear of: known failures, and opparity's own errors."""

    def run(self, operations: Sequence[Operation], too_deep: bool) -> None:
        """`too_deep` says that these operations together are known to be beyond the judge."""
        rest = tuple(operation for operation in operations if parts.joinable(operation))
        if len(rest) < 2:
            return
        for _ in range(_MOST_SEARCHES):
            too_deep = too_deep or self._outcomes([rest])[0].status in (Status.INCONCLUSIVE, Status.UNSUPPORTED)
            failing = self._first_failing(list(_windows(rest)) if too_deep else [rest])
            if failing is None:
                return
            places = self._everywhere(self._smallest(failing), rest)
            sifted = {part: self._judge.sifted(name_of(part), f.case, self._judged[part]) for part, f in places.items()}
            self.counted += [outcome for outcome in sifted.values() if outcome.status is Status.KNOWN]
            if new := {part: outcome.failure for part, outcome in sifted.items() if outcome.failure}:
                self.found.append(new)
            faulty = {operation for part in places for operation in part}
            if not (rest := tuple(operation for operation in rest if operation not in faulty)):
                return
        self.notes.append(f"the search for faulty subgraphs stopped after {_MOST_SEARCHES}, and there may be more")

    def _smallest(self, part: Part) -> Part:
        """Halve it while a half fails. Then drop ever shorter stretches, until no single operator can go."""
        while smaller := self._first_failing(self._components(part)) or self._first_failing(_halves(part)):
            part = smaller
        length = math.ceil(len(part) / 4)
        while len(part) > 1:
            rests = [part[:start] + part[start + length :] for start in range(0, len(part), length)]
            if smaller := self._first_failing([rest for rest in rests if rest]):
                return self._smallest(smaller)
            if length == 1:
                break
            length = math.ceil(length / 2)
        return part

    def _everywhere(self, part: Part, among: Part) -> dict[Part, Failure]:
        """The same operators at the same distances from each other, as a repeated layer has them."""
        by_index = {operation.index: operation for operation in among}
        twins, taken = [part], set(part)
        for first in among:
            shifted = (by_index.get(first.index + operation.index - part[0].index) for operation in part)
            twin = tuple(other for other, own in zip(shifted, part, strict=True) if other and other.name == own.name)
            if len(twin) == len(part) and taken.isdisjoint(twin) and self._wiring(twin) == self._wiring(part):
                twins.append(twin)
                taken |= set(twin)
        pairs = zip(twins, self._outcomes(twins), strict=True)
        return {twin: outcome.failure for twin, outcome in pairs if outcome.failure}

    def _wiring(self, part: Part) -> list[list[int]]:
        """For each operation, the positions in the part of those that feed it."""
        makers = {value: position for position, operation in enumerate(part) for value in operation.makes}
        return [[makers[value] for value in operation.reads if value in makers] for operation in part]

    def _components(self, part: Part) -> list[Part]:
        """The connected pieces of more than one operator, if it falls apart."""
        labels = list(range(len(part)))
        for position, feeders in enumerate(self._wiring(part)):
            joined = {labels[feeder] for feeder in feeders}
            labels = [labels[position] if label in joined else label for label in labels]
        pieces = [tuple(op for op, own in zip(part, labels, strict=True) if own == label) for label in set(labels)]
        return sorted((piece for piece in pieces if 1 < len(piece) < len(part)), key=len)

    def _first_failing(self, candidates: Sequence[Part]) -> Part | None:
        """Small ones go to the target together. A large one is worth a graph of its own, and may spare the others."""
        width = _AT_ONCE if max(map(len, candidates), default=0) <= _WINDOW else 1
        for start in range(0, len(candidates), width):
            some = candidates[start : start + width]
            for part, outcome in zip(some, self._outcomes(some), strict=True):
                if outcome.failure and outcome.failure.company:
                    del self._judged[part]
                    (outcome,) = self._outcomes([part])
                if outcome.failure:
                    return part
        return None

    def _outcomes(self, candidates: Sequence[Part]) -> list[Outcome]:
        if fresh := [part for part in dict.fromkeys(candidates) if part not in self._judged]:
            cases = parts.cases_of(self._trace, fresh, parts.SUBGRAPH)
            self._judged |= zip(fresh, self._judge.judge(Source(parts.SUBGRAPH), cases), strict=True)
            self._judge.forget_graphs()
            self.counted += [self._judged[part] for part in fresh if self._judged[part].status is Status.ERROR]
        return [self._judged[part] for part in candidates]


def name_of(part: Part) -> str:
    return " + ".join(operation.name for operation in part)


def _halves(part: Part) -> list[Part]:
    """The middle half holds what the cut between the other two would separate."""
    half, quarter = len(part) // 2, len(part) // 4
    return [part[:half], part[half:], part[quarter : quarter + half + 1]] if len(part) > 3 else []


def _windows(part: Part) -> Iterator[Part]:
    for start in range(0, max(len(part) - _OVERLAP, 1), _WINDOW - _OVERLAP):
        yield part[start : start + _WINDOW]
