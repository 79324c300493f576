"""Placements as text: `Shard(0)` on a line of ranks, `(Partial(), Shard(1))` on a grid."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from opparity._cases.case import Case, Tensor
from opparity._cases.choosers import Chooser
from opparity._core.errors import UsageError, unknown

REPLICATE, PARTIAL = "Replicate()", "Partial()"
_WORD = re.compile(r"Replicate\(\)|Partial\((?:sum|'sum')?\)|Shard\((?:dim=)?(-?\d+)\)")
Asked = dict[str | int, tuple[str, ...]]
"""The user's placements, by a tensor's name or position."""


def words(text: str) -> tuple[str, ...]:
    """One for each axis of the mesh."""
    found = _WORD.finditer(text.replace(" ", ""))
    return tuple(f"Shard({m[1]})" if m[1] else REPLICATE if m[0] == REPLICATE else PARTIAL for m in found)


def objects(placement: Iterable[str]) -> list[Placement]:
    return [Replicate() if w == REPLICATE else Partial() if w == PARTIAL else Shard(_dim(w)) for w in placement]


def fits(placement: Iterable[str], tensor: Tensor) -> bool:
    return set(placement) <= set(_options(tensor))


def drawn(chooser: Chooser, case: Case, axes: int) -> Case:
    def draw(name: str, tensor: Tensor) -> str:
        options = _options(tensor)
        usual = {REPLICATE: 3, "Shard(0)": 4, PARTIAL: 1.5 if tensor.inexact else 0.5}
        weights = [usual.get(word) or 3 / tensor.ndim**0.5 for word in options]
        return options[chooser.pick(f"placement:{name}", weights)]

    return _placed(case, {name: [draw(name, tensor) for _ in range(axes)] for name, tensor in _distinct(case).items()})


def enumerated(case: Case, axes: int, most: int) -> list[Case]:
    """Every combination that spreads something. If they are too many: each tensor alone, then a sample."""
    tensors = _distinct(case)
    options = [list(itertools.product(_options(tensor), repeat=axes)) for tensor in tensors.values()]
    plain = tuple(each[0] for each in options)
    if math.prod(map(len, options)) - 1 <= most:
        chosen = list(itertools.product(*options))[1:]
    else:
        rng = random.Random(case.seed)
        alone = [(*plain[:n], option, *plain[n + 1 :]) for n, each in enumerate(options) for option in each[1:]]
        mixed = (tuple(rng.choice(each) for each in options) for _ in range(4 * most))
        some = alone if len(alone) <= most // 2 else rng.sample(alone, most // 2)
        chosen = [each for each in dict.fromkeys([*some, *mixed]) if each != plain][:most]
    return [_placed(case, dict(zip(tensors, each, strict=True))) for each in chosen or [plain]]


def read(option: Any, axes: int) -> Asked:
    """Validate what the user typed."""
    if not isinstance(option, Mapping | list | tuple):
        example = "{'x': 'Shard(0)'} or ['Shard(0)', None]"
        raise UsageError(f"The target option placements must be like {example}, not {option!r}.")
    asked: Asked = {}
    for key, value in option.items() if isinstance(option, Mapping) else enumerate(option):
        if value is None:
            continue
        parts = value if isinstance(value, list | tuple) else [value]
        text = ",".join(part if isinstance(part, str) else repr(part) for part in parts)
        asked[key] = words(text)
        if len(asked[key]) != axes or _WORD.sub("", text.replace(" ", "")).strip("()[],"):
            raise UsageError(
                f"The placement of {key!r} must be one of Shard(dim), Replicate() and Partial() "
                f"for each of the mesh's {axes} axes, not {value!r}."
            )
    return asked


def as_asked(case: Case, asked: Asked, strict: bool) -> Case:
    """Without `strict`, a placement is left out where the case has no such tensor or axis."""
    names: dict[str | int, str] = {name.removeprefix("self."): name for name in reversed(case.tensors)}
    names |= {name: name for name in case.tensors} | dict(enumerate(case.arguments))
    placement = {}
    for key, given in asked.items():
        if key in names:
            tensor = case.tensors[names[key]]
            wanted = [f"Shard({_dim(w) + tensor.ndim})" if "-" in w else w for w in given]
            if fits(wanted, tensor):
                placement[names[key]] = _text(wanted)
            elif strict:
                kind = f"{tensor.dtype} of shape {tensor.shape}"
                raise UsageError(f"{names[key]} is {kind}, so it cannot be {_text(given)}.")
        elif strict:
            raise unknown("tensor", key, case.tensors)
    return replace(case, placement=placement)


def _options(tensor: Tensor) -> list[str]:
    """Simplest first. Booleans and 8-bit floats have no summands."""
    shards = [f"Shard({dim})" for dim in range(tensor.ndim)]
    adds = tensor.dtype != torch.bool and not (tensor.inexact and tensor.dtype.itemsize == 1)
    return [REPLICATE, *shards[:1], *[PARTIAL] * adds, *shards[1:]]


def _distinct(case: Case) -> dict[str, Tensor]:
    """A tensor that is passed twice is spread once, under its first name."""
    found: dict[str, Tensor] = {}
    for name, tensor in case.tensors.items():
        if tensor.storage is None or tensor not in found.values():
            found[name] = tensor
    return found


def _placed(case: Case, chosen: Mapping[str, Sequence[str]]) -> Case:
    return replace(case, placement={name: _text(each) for name, each in chosen.items() if set(each) != {REPLICATE}})


def _text(placement: Sequence[str]) -> str:
    return placement[0] if len(placement) == 1 else f"({', '.join(placement)})"


def _dim(word: str) -> int:
    return int(word.removeprefix("Shard(").removesuffix(")"))
