"""The error of a model that is lossy on purpose, by layer."""

import sys
from collections import Counter
from collections.abc import Iterator

from opparity._checks.budget import relative_error
from opparity._core.measurements import Layer
from opparity._locate.pairs.aligning import Links
from opparity._locate.pairs.matching import Matcher
from opparity._locate.pairs.parts import Part
from opparity._locate.pairs.side import Side
from opparity._locate.pairs.weights import Weights

_LARGEST_SHARE = 0.3
"""Of the reference's values. A module that computes more is shown by its children."""


def layers_of(matcher: Matcher, links: Links) -> Iterator[Layer]:
    reference, subject = matcher.reference, matcher.subject
    ours = {link.value: value for value, link in links.items() if value in subject.graph.makers}
    weights, seen = Weights(subject, reference), set[int]()
    for path, returned in _layer_calls(reference):
        end = reference.graph.makers[returned].index
        inside = [value for value in ours if _is_in(reference.computed[value].place.module, path) and value not in seen]
        inside = [value for value in inside if reference.computed[value].index <= end]
        if inside:
            seen.update(inside)
            last = ours[max(inside, key=lambda value: reference.computed[value].index)]
            before = {value: link for value, link in links.items() if link.value not in inside}
            alone = Part(matcher, weights, before, {last: links[last]}, False)
            errors = relative_error(subject.values[last], alone.expected), alone.error
            yield Layer(path, *(min(error, sys.float_info.max) for error in errors))


def _layer_calls(reference: Side) -> list[tuple[str, int]]:
    calls = [(path, value) for path, value in reference.graph.returns if value in reference.graph.makers and path]
    sizes = Counter(
        path
        for node in reference.computed.values()
        for path in {path for path, _ in calls}
        if _is_in(node.place.module, path)
    )
    parents = {path for path in sizes if any(other != path and _is_in(other, path) for other in sizes)}
    fitting = {path for path in sizes if path not in parents or sizes[path] <= _LARGEST_SHARE * len(reference.computed)}
    outermost = {path for path in fitting if not any(other != path and _is_in(path, other) for other in fitting)}
    return [call for call in calls if call[0] in outermost]


def _is_in(module: str, path: str) -> bool:
    return f"{module}.".startswith(f"{path}.")
