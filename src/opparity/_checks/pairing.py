"""Says which parameter or buffer of a reference module is which of the subject's."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from opparity._cases.observation import identical
from opparity._core.text import abridged

State = Mapping[str, torch.Tensor]
Effects = Mapping[str, torch.Tensor]
"""For each tensor of a module, the gradient that one call sends it plus its value after that call."""


def pair(mine: State, theirs: State, effects: Callable[[], tuple[Effects, Effects]]) -> dict[str, str]:
    """The subject's name for each tensor of the reference that has a partner.

    Namesakes pair, unless their values show that the names are swapped. The rest pair by value, and
    `effects` is called only to tell equal values apart.
    """
    plain = {_plain(name): name for name in mine}
    namesakes = {name: plain[_plain(name)] for name in theirs if _plain(name) in plain}
    agreeing = {name: twin for name, twin in namesakes.items() if _equal(theirs[name], mine[twin])}
    moved = any(_equal(theirs[name], tensor) for name in namesakes.keys() - agreeing for tensor in mine.values())
    pairs = {} if moved else agreeing
    free = [twin for twin in mine if twin not in pairs.values()]
    equal = [(name, twin) for name in theirs if name not in pairs for twin in free if _equal(theirs[name], mine[twin])]
    tied = any(count > 1 for side in zip(*equal, strict=True) for count in Counter(side).values())
    on_mine, on_theirs = effects() if tied else ({}, {})

    def unlikeness(names: tuple[str, str]) -> tuple[float, bool, bool]:
        name, twin = names
        known = name in on_theirs and twin in on_mine
        distance = torch.dist(on_theirs[name], on_mine[twin]).nan_to_num(torch.inf).item() if known else 0
        return distance, namesakes.get(name) != twin, name.rpartition(".")[2] != twin.rpartition(".")[2]

    same_shape = [(name, twin) for name, twin in namesakes.items() if theirs[name].shape == mine[twin].shape]
    for name, twin in (*sorted(equal, key=unlikeness), *same_shape):
        if name not in pairs and twin not in pairs.values():
            pairs[name] = twin
    return pairs


def notes(mine: State, theirs: State, pairs: Mapping[str, str]) -> list[str]:
    """Names what is not compared."""
    frozen = [twin for name, twin in pairs.items() if theirs[name].requires_grad and not mine[twin].requires_grad]
    lists = {
        "nothing in the reference pairs with the subject's {}": [name for name in mine if name not in pairs.values()],
        "nothing in the subject pairs with the reference's {}": [name for name in theirs if name not in pairs],
        "the subject, unlike the reference, asks for no gradient of {}": frozen,
    }
    return [f"{text.format(abridged(names))}, so that is not compared" for text, names in lists.items() if names]


def _plain(name: str) -> str:
    """Without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


def _equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    """In the narrower of their dtypes."""
    if left.shape != right.shape or left.is_floating_point() != right.is_floating_point():
        return False
    dtype = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
    first = (slice(1),) * left.ndim
    # Most pairs differ in their first element already.
    return all(identical(*(t.detach()[part].to("cpu", dtype) for t in (left, right))) for part in (first, ...))
