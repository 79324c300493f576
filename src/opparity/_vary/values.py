"""Other values of the arguments and of a module's parameters. All are finite, and of sizes that models meet."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from opparity._cases.case import Case, Tensor
from opparity._cases.given import is_dense
from opparity._cases.values import values_of, with_values
from opparity._checks.subject import Subject, module_of
from opparity._core.text import abridged
from opparity._vary.contents import Contents, dice_for, holding, shapes_of

_RECIPES = ("normal", "wide", "exp_edge", "offset", "small", "ties", "negative", "positive", "zeros", "constant")
_NEVER_TOGETHER = ("wide", "exp_edge", "offset", "negative")
"""Products of two such tensors are far from anything that a model computes."""
_FEW = 4
_ALONE = 3
"""How many arguments get each recipe by themselves, since the others may have to keep to the example's range."""


def other_values(case: Case, contents: Mapping[str, Contents]) -> Iterator[Case]:
    """Each mild recipe in every argument at once, and each recipe in single arguments."""
    names, shapes, dice = list(case.arguments), shapes_of(case), random.Random(case.seed)
    for number, recipe in enumerate(_RECIPES[: _FEW if case.large else None]):
        singles = dice.sample(names[1:], min(len(names), _ALONE) - 1) if names else []
        together = [] if recipe in _NEVER_TOGETHER or len(names) == 1 else [names]
        groups = [*together, *([name] for name in (*names[:1], *singles))]
        for turn, chosen in enumerate(groups[: 1 if case.large else None]):
            varied = replace(case, seed=hash((case.seed, number, turn)) % 2**31)
            for name in chosen:
                values = contents[name].other(recipe, dice_for(shapes[name], varied.seed, names.index(name)), shapes)
                varied = varied.with_tensor(name, holding(case.tensors[name], values))
            yield varied


def fixed_parameters(subject: Subject, case: Case) -> str | None:
    """Why the two sides cannot be given other parameters alike, if they cannot."""
    if subject.reference is not subject.function:
        theirs = subject.reference_state
        shared = {name for name in theirs.keys() & case.state.keys() if theirs[name].shape == case.state[name].shape}
        lone = [name for name, spec in {**theirs, **case.state}.items() if spec.inexact and name not in shared]
        if lone:
            return f"only one side has {abridged(lone)}"
        for function in (subject.function, subject.reference):
            parts = module.modules() if (module := module_of(function)) else ()
            if held := [name for part in parts for name, value in vars(part).items() if _may_be_derived(value)]:
                return f"the attribute {held[0]} may have been worked out from them"
    return None


def _may_be_derived(value: object) -> bool:
    return is_dense(value) and value.is_floating_point()  # type: ignore[attr-defined]


def other_parameters(case: Case, draws: int) -> Iterator[Case]:
    for draw in range(draws):
        state = {name: _moved(spec, case.seed, draw, number) for number, (name, spec) in enumerate(case.state.items())}
        yield replace(case, state=state)


def _moved(spec: Tensor, *key: int) -> Tensor:
    """Positive values stay positive, as a variance must. A mask stays as it is."""
    if not (spec.dtype.is_floating_point and spec.numel) or spec.storage is not None or 0 in spec.geometry.strides:
        return spec
    values, noise = values_of(spec).double(), dice_for(spec.shape, *key).normal()
    low, high = values.aminmax()
    if not values.isfinite().all() or (low != high and 0 in (low, high) and ((values == low) | (values == high)).all()):
        return spec
    spread = values.std(correction=0) if low != high else torch.tensor(1.0)
    moved = values * (noise / 2).exp() if low > 0 else values + noise * spread / 2
    return with_values(spec, moved.to(spec.dtype))
