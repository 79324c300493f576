"""Properties of a whole tensor that some operators need. Each turns a recipe's values into ones that have it."""

from collections.abc import Callable

import torch

from opparity._cases.case import Domain
from opparity._cases.recipes import Dice

Structure = Callable[[torch.Tensor, Dice, Domain], torch.Tensor]


def _identity(values: torch.Tensor) -> torch.Tensor:
    return torch.eye(*values.shape[-2:], dtype=values.dtype)


def _unique(values: torch.Tensor, dice: Dice, domain: Domain) -> torch.Tensor:
    """Distinct integers within the bounds along the last axis."""
    length = values.size(-1) if values.ndim else 1
    pool = Dice((*values.shape[:-1], int(domain.high - domain.low) + 1), dice.generator)
    return (pool.uniform().argsort(-1)[..., :length] + int(domain.low)).reshape(values.shape)


def _invertible(values: torch.Tensor, dice: Dice, domain: Domain) -> torch.Tensor:
    """Dominant on a diagonal, so both triangles are well conditioned too."""
    return values + _identity(values) * (values.abs().sum(-1, keepdim=True) + 1)


STRUCTURES: dict[str, Structure] = {
    "sign": lambda values, dice, _: dice.among(1, -1),
    "simplex": lambda values, *_: values.softmax(-1) if values.ndim else torch.ones_like(values),
    "log_simplex": lambda values, *_: values.log_softmax(-1),
    "sorted": lambda values, *_: values.sort(-1).values,
    "unique": _unique,
    "symmetric": lambda values, *_: (values + values.mH) / 2,
    "positive_definite": lambda values, *_: _invertible((values + values.mH) / 2, *_),
    "invertible": _invertible,
}
