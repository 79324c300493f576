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


def without_repeats(values: torch.Tensor) -> torch.Tensor:
    """Sorted values in their final dtype, with each repeat along the last axis moved on to the next number."""
    if not values.is_floating_point():
        return _rising(values.long(), torch.iinfo(values.dtype).max).to(values.dtype)
    info, bits = torch.finfo(values.dtype), {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.dtype.itemsize]
    # Floats are numbered by their bits. Subnormals are left out, since flushing them to zero would repeat it.
    tiny, largest = torch.tensor([info.tiny, info.max], dtype=values.dtype, device="cpu").view(bits).tolist()
    numbers = (values.abs().view(bits).long() - tiny + 1).clamp(min=0) * values.sign().long()
    numbers = _rising(numbers, largest - tiny + 1)
    return (numbers.abs() + tiny - 1).to(bits).view(values.dtype) * numbers.sign().to(values.dtype)


def _rising(numbers: torch.Tensor, most: int) -> torch.Tensor:
    """Each at least one more than the last, and none above `most`."""
    length = numbers.size(-1)
    steps = torch.arange(length, device="cpu")
    # Raising those at the very bottom keeps the subtraction inside int64.
    numbers = numbers.maximum(steps + torch.iinfo(torch.int64).min)
    return (numbers - steps).cummax(-1).values.clamp(max=most - length + 1) + steps


STRUCTURES: dict[str, Structure] = {
    "sign": lambda values, dice, _: dice.among(1, -1),
    "simplex": lambda values, *_: values.softmax(-1) if values.ndim else torch.ones_like(values),
    "log_simplex": lambda values, *_: values.log_softmax(-1),
    "sorted": lambda values, *_: values.sort(-1).values,
    "increasing": lambda values, *_: values.sort(-1).values,
    "unique": _unique,
    "symmetric": lambda values, *_: (values + values.mH) / 2,
    "positive_definite": lambda values, *_: _invertible((values + values.mH) / 2, *_),
    "invertible": _invertible,
}
