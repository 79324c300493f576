"""The last operators behind each output of a long tape. Their rounding is a part of the whole's, and cheap to rerun."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from opparity._cases.case import leaves
from opparity._cases.observation import Slot
from opparity._judge.evidence import Values
from opparity._reference.memory import Memory
from opparity._reference.replay import schedule
from opparity._reference.tape import Node, Ref, Tape

_LEAST_WORK = 2**25
"""A tape with less is rerun in about a tenth of a second."""
_SHARE, _MOST_SHARE = 1 / 8, 1 / 2
"""Of an output's work, that its tail has if it can; and of the tape's, that all tails together may have."""
_TERMS_PER_ELEMENT = 64
"""A product adds up about this many terms in the time that it takes to widen and jitter one element."""


def values_and_tails(
    tape: Tape, refs: Mapping[Slot, Ref], exactly: Callable[[Tape, Sequence[Ref]], list[torch.Tensor]]
) -> tuple[Values, dict[Slot, Tape]]:
    """From one exact replay. A tail is a tape that starts from the values which the earlier operators leave."""
    starts, wanted = _starts(tape, refs), list(refs.values())
    if starts:
        _share_weights(tape, wanted)
    rest, rests = tape, {0: tape}
    for before, start in itertools.pairwise(sorted({0, *starts.values()})):
        head, later = tape.nodes[before:start], tape.nodes[start:]
        needed = {ref.storage for ref in wanted}
        needed |= {ref.storage for node, _ in schedule(replace(tape, nodes=later), wanted) for ref in _touched(node)}
        made = sorted(needed & {ref.storage for node in head for ref in node.results if ref})
        values = exactly(replace(rest, nodes=head), [_whole(tape, storage) for storage in made])
        sources = rest.sources | dict(zip(made, values, strict=True))
        rest = rests[start] = replace(tape, nodes=later, sources=sources)
    return dict(zip(refs, exactly(rest, wanted), strict=True)), {slot: rests[start] for slot, start in starts.items()}


def _share_weights(tape: Tape, wanted: Sequence[Ref]) -> None:
    """The oracle holds each of them in float64 anyway, as the value of an input after the call."""
    written = {ref.storage for node in tape.nodes for ref in node.results if ref}
    for storage in {ref.storage for ref in wanted} & tape.sources.keys() - written:
        tape.shared[storage] = Memory(tape).read(_whole(tape, storage))
        del tape.sources[storage]


def _starts(tape: Tape, refs: Mapping[Slot, Ref]) -> dict[Slot, int]:
    """Where each tail starts, if tails would save time. Gradients end all along a tape, and edit its inputs."""
    if len(tape.nodes) < 2 or any(slot.kind == "gradient" for slot in refs):
        return {}
    work = {id(node): _work(node) for node in tape.nodes}
    if (whole := sum(work.values())) < _LEAST_WORK:
        return {}
    places, starts, spent = {id(node): place for place, node in enumerate(tape.nodes)}, {}, 0.0
    for slot, ref in refs.items():
        if slot.kind == "output" and (nodes := [id(node) for node, _ in reversed(schedule(tape, [ref]))]):
            totals = list(itertools.accumulate(work[node] for node in nodes))
            first = max(sum(total <= _SHARE * totals[-1] for total in totals) - 1, 0)
            starts[slot], spent = places[nodes[first]], spent + totals[first]
            if spent > _MOST_SHARE * whole:
                return {}
    return starts


def _touched(node: Node) -> list[Ref]:
    return leaves([node.arguments, node.results], Ref)


def _work(node: Node) -> float:
    made = sum(math.prod(ref.shape) for ref in node.results if ref)
    return sum(math.prod(ref.shape) for ref in _touched(node)) + made * node.semantics.depth / _TERMS_PER_ELEMENT


def _whole(tape: Tape, storage: int) -> Ref:
    dtype, length = tape.storages[storage]
    return Ref(storage, dtype, (length,), (1,), 0, conj=False, neg=False, constant=False)
