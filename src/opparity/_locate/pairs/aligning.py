"""Lines the subject up with the reference, by running it and putting the reference's value in place of each like one.

So no difference is inherited. After a gross fault nothing is alike any more. The earliest value that is left over is
then tried against a few of the reference's, and it is linked to the one that makes the values after it alike again.
"""

import itertools
from collections.abc import Mapping

import torch

from opparity._locate.pairs.matching import Link, Matcher, is_flat
from opparity._models.graph import Node, Values

Links = dict[int, Link]
"""By the subject's value."""
_PATIENCE = 48
"""How many values may follow one that is left over, before it is taken for a fault."""
_LOOKAHEAD = 12
_BY_LIKENESS, _BY_ORDER, _SAME_PLACE = 3, 5, 4
_MOST_FAILED_GUESSES = 2000
_UNRELATED = 1.2
"""Independent values are about 1.4 apart."""


def aligned(matcher: Matcher, given: Mapping[int, Link], alike: float) -> Links:
    """`given` are the links that are known, such as the inputs. Values up to `alike` apart are taken to be the same."""
    return _Alignment(matcher, given, alike).run()


def by_likeness(matcher: Matcher, values: Values, most: float) -> Links:
    """Each of these values that is closer to one of the reference's than any other is. Nothing is run."""
    best: dict[int, tuple[float, int, Link]] = {}
    for value, tensor in values.items():
        if value in matcher.subject.computed and matcher.subject.is_real(value) and not is_flat(tensor):
            for distance, link in itertools.islice(matcher.ranked(value, tensor, False, most), 1):
                best[link.value] = min(best.get(link.value, (most + 1, value, link)), (distance, value, link))
    return {value: link for _, value, link in best.values()}


class _Alignment:
    def __init__(self, matcher: Matcher, given: Mapping[int, Link], alike: float) -> None:
        self._matcher, self._alike = matcher, alike
        self._subject, self._reference, self._graph = matcher.subject, matcher.reference, matcher.subject.graph
        self._chosen, self._links = dict(given), {v: link for v, link in given.items() if v in self._graph.sources}
        self._now, self._own = dict(self._subject.values), dict(self._subject.values)
        """The values that later nodes get, and those that their own nodes made."""
        self._inputs: dict[Node, list[object]] = {}
        self._latest = dict.fromkeys(self._graph.sources, -1)
        """For each value, the position in the reference of the latest linked value that it is computed from."""
        self._left_over: dict[int, int] = {}
        """The values from which no linked one is computed yet, each with how many values came before it."""
        self._counts: dict[int, int] = {}
        self._taken = set(self._links.values())
        self._tried: set[int] = set()
        self._failed_guesses = 0

    def run(self) -> Links:
        nodes, position = self._graph.nodes, 0
        while position < len(nodes) or self._left_over:
            if position < len(nodes):
                self._advance(nodes[position])
                position += 1
            oldest = next(iter(self._left_over), None)
            waited = oldest is not None and self._counts[position - 1] - self._left_over[oldest] > _PATIENCE
            if oldest is not None and (waited or position == len(nodes)):
                del self._left_over[oldest]
                self._tried.add(oldest)
                if link := self._rejoining(oldest, position):
                    self._chosen[oldest], position = link, self._graph.makers[oldest].index
                    self._go_back(position)
        return self._links

    def _go_back(self, position: int) -> None:
        makers = self._graph.makers
        self._links = {v: link for v, link in self._links.items() if v not in makers or makers[v].index < position}
        self._left_over = {v: count for v, count in self._left_over.items() if makers[v].index < position}
        self._taken = set(self._links.values())

    def _advance(self, node: Node) -> None:
        needs = self._graph.needs(node)
        inputs = [self._now.get(value) for value in needs]
        before = self._inputs.get(node) or [self._subject.values.get(value) for value in needs]
        if any(now is None or now is not then for now, then in zip(inputs, before, strict=True)):
            self._own |= self._graph.step(node, self._now)
            self._inputs[node] = list(inputs)
        latest, count = max((self._latest[value] for value in needs), default=-1), self._counts.get(node.index - 1, 0)
        for value in node.makes:
            self._latest[value] = latest
            if value in self._own:
                self._now[value] = self._own[value]
            if value in self._subject.computed and self._own[value].shape == self._subject.values[value].shape:
                count += self._subject.is_real(value)
                if link := self._chosen.get(value) or self._match(value, self._own[value], latest):
                    self._link(value, link)
                elif value not in self._tried and (
                    self._subject.is_real(value) or self._own[value].dtype == torch.bool
                ):
                    # Wrong indices are put down to the lookup that uses them.
                    self._left_over[value] = count
        self._counts[node.index] = count

    def _match(self, value: int, tensor: torch.Tensor, latest: int) -> Link | None:
        """Among equally close values, the next one that is free, or else the one that it was computed from."""

        def rank(pair: tuple[float, Link]) -> tuple[float, int, int]:
            position = self._position(pair[1])
            free = pair[1] not in self._taken
            return pair[0], 0 if free and position > latest else 1 if position == latest else 2 + (not free), position

        return min(self._matcher.closest(value, tensor, self._alike), key=rank, default=(0, None))[1]

    def _position(self, link: Link) -> int:
        return self._reference.graph.makers[link.value].index

    def _link(self, value: int, link: Link) -> None:
        self._links[value], real = link, self._subject.is_real(value)
        self._taken.add(link)
        self._now[value] = self._matcher.in_place_of(self._own[value], link)
        self._latest[value] = self._position(link) if real else self._latest[value]
        if self._left_over and (value in self._chosen or not (real and is_flat(self._own[value]))):
            for node in self._graph.behind([value], self._links)[0]:
                for made in node.makes:
                    if real or not self._subject.is_real(made):
                        self._left_over.pop(made, None)

    def _rejoining(self, value: int, end: int) -> Link | None:
        """The reference's value that, in place of this one, makes a value before `end` alike again."""
        nodes, count = list[Node](), 0
        for node in itertools.takewhile(lambda node: node.index < end, self._graph.following(value)):
            count += any(made in self._subject.computed and self._subject.is_real(made) for made in node.makes)
            nodes += [node] if count <= _LOOKAHEAD else []
        for link in self._guesses(value) if nodes and self._failed_guesses < _MOST_FAILED_GUESSES else ():
            try:
                if self._rejoins(value, link, nodes):
                    return link
            except Exception:
                # Another tensor's elements may be no valid indices.
                pass
            self._failed_guesses += 1
        return None

    def _rejoins(self, value: int, link: Link, nodes: list[Node]) -> bool:
        trial = self._now | {value: self._matcher.in_place_of(self._own[value], link)}
        for node in nodes:
            trial |= (made := self._graph.step(node, trial))
            for later, tensor in made.items():
                if later in self._subject.computed and later not in self._links and self._subject.is_real(later):
                    found = self._match(later, tensor, self._position(link))
                    fresh = found and found not in self._taken and self._position(found) > self._position(link)
                    if fresh and not is_flat(tensor):
                        return True
        return False

    def _guesses(self, value: int) -> list[Link]:
        """The values that resemble it most, those that come next in the reference, and the one it is computed from."""
        guesses, latest, tensor = list[Link](), self._latest[value], self._own[value]
        cuts = {self._links[v].layout.cut for v in self._graph.behind([value], self._links)[1] if v in self._links}
        sliced = {cut[1:] for cut in cuts if cut}
        for cut in (False, True) if sliced or any(link.layout.cut for link in self._chosen.values()) else (False,):
            ranked = [
                (distance, link)
                for distance, link in self._matcher.ranked(value, tensor, cut, 2)
                if (link not in self._taken and self._position(link) > latest) or self._position(link) == latest
                if not (link.layout.cut and sliced) or link.layout.cut[1:] in sliced
            ]
            guesses += [link for distance, link in ranked[:_BY_LIKENESS] if distance < _UNRELATED]
            upcoming = sorted({self._position(link) for _, link in ranked})[:_BY_ORDER]
            guesses += [link for position in upcoming for link in self._at(position, ranked)]
        # A pointwise step would rejoin in any layout, so the plainest is tried first.
        return sorted(dict.fromkeys(guesses), key=lambda link: (self._position(link), link.layout.permutes))

    def _at(self, position: int, ranked: list[tuple[float, Link]]) -> list[Link]:
        """If none of them resembles the value, its layout is not known either."""
        here = [pair for pair in ranked if self._position(pair[1]) == position]
        plain_first = sorted((link for _, link in here), key=lambda link: link.layout.permutes)
        return [here[0][1], *plain_first[: 1 if here[0][0] < _UNRELATED / 2 else _SAME_PLACE]]
