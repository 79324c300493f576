"""Where a generator's decisions come from: a balanced sequence, or a recorded one."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

Choice = tuple[str, int]
Coverage = defaultdict[Choice, Counter[Choice]]
"""For each decision, how often it has been made together with each other one."""


def new_coverage() -> Coverage:
    return defaultdict(Counter)


class Chooser:
    """Makes and records decisions. Every decision is a number, and smaller is simpler.

    Decisions in `fixed` are replayed; `kind*` stands for all of a kind.
    The rest are drawn, or are the simplest when there is no `rng`.
    With a `coverage`, options go to whichever is furthest behind its share in company with the decisions
    already made, which reaches every pair of options far sooner than chance does.
    """

    def __init__(
        self,
        fixed: Mapping[str, int],
        rng: random.Random | None = None,
        coverage: Coverage | None = None,
    ) -> None:
        self.made: dict[str, int] = {}
        self._fixed = fixed
        self._rng = rng
        self._coverage = coverage
        self._balanced: list[Choice] = []
        self._uses: dict[str, int] = {}

    def pick(self, kind: str, weights: Sequence[float]) -> int:
        key = self._key(kind)
        fixed = self._fixed.get(key, self._fixed.get(f"{kind}*"))
        if fixed is not None:
            index = min(fixed, len(weights) - 1)
        elif self._rng is None or len(weights) == 1:
            index = 0
        elif self._coverage is None:
            index = self._rng.choices(range(len(weights)), weights)[0]
        else:
            index = self._most_overdue(key, weights, self._rng, self._coverage)
        self.made[key] = index
        self._balanced.append((key, index))
        return index

    def number(self, kind: str, low: int, high: int, likely: Sequence[int] = ()) -> int:
        """A number within bounds. It is drawn from `likely` when that is given."""
        key = self._key(kind)
        if key in self._fixed:
            value = self._fixed[key]
        elif self._rng is None:
            value = low
        else:
            value = self._rng.choice(likely) if likely else self._rng.randint(low, max(low, high))
        self.made[key] = value = max(low, min(value, high))
        return value

    def commit(self) -> None:
        """Count this case's decisions as covered."""
        if self._coverage is not None:
            for choice in self._balanced:
                self._coverage[choice].update(self._balanced)

    def _key(self, kind: str) -> str:
        # Counting by kind keeps most keys in place when a replay takes another branch.
        uses = self._uses[kind] = self._uses.get(kind, 0) + 1
        return kind if uses == 1 else f"{kind}#{uses}"

    def _most_overdue(self, key: str, weights: Sequence[float], rng: random.Random, coverage: Coverage) -> int:
        overdue = []
        for index, weight in enumerate(weights):
            seen, need = coverage[key, index].get, 0.0
            for other in (*self._balanced, (key, index)):
                need += 1 / (seen(other, 0) + 0.4)
            overdue.append(weight * need * (0.7 + 0.6 * rng.random()))
        return overdue.index(max(overdue))
