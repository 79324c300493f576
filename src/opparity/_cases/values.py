"""From a tensor's description to its elements, and back."""

import math
import warnings
from dataclasses import replace

import torch

from opparity._cases import case, recipes
from opparity._cases.case import ANY, Domain, Drawn, Tensor
from opparity._cases.recipes import Dice
from opparity._cases.structures import STRUCTURES, without_repeats

_PERIOD = 251
"""A prime, so that an index that wraps at a power of two lands on another value."""
_FEW, _MANY = 2**16, 2**19
_LEAVE_SOFT_BOUNDS = recipes.NON_FINITE | {"ties", "zeros", "near_one", "limits"}


def values_of(tensor: Tensor) -> torch.Tensor:
    """The elements as an operator sees them, in a new contiguous CPU tensor."""
    if tensor.numel == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor.values, bytes):
        values = torch.frombuffer(bytearray(tensor.values), dtype=tensor.dtype).view(tensor.shape)
    elif tensor.numel > case.HUGE:
        values = period_of(tensor).repeat(tensor.numel // _PERIOD + 1)[: tensor.numel].view(tensor.shape)
    else:
        values = _draw(tensor, tensor.values)
        values = values if values.dtype == tensor.dtype else values.to(dtype=tensor.dtype)
        # Rounding makes repeats of its own, so they are removed after it.
        if tensor.domain.structure == "increasing":
            values = without_repeats(values)
    strides = tensor.geometry.strides
    if 0 in strides:
        values = values[tuple(slice(1 if stride == 0 else None) for stride in strides)].expand(tensor.shape)
    return values.contiguous()


def peek(tensor: Tensor) -> torch.Tensor:
    """`values_of` for a caller that will not write to them. A large tensor's are not copied."""
    if tensor.numel < _FEW or not isinstance(tensor.values, bytes) or 0 in tensor.geometry.strides:
        return values_of(tensor)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(tensor.values, dtype=tensor.dtype).view(tensor.shape)


def representative(values: torch.Tensor) -> torch.Tensor:
    """All the elements, or of very many an even sample with the smallest and the largest."""
    if values.numel() <= _MANY:
        return values
    flat = values.reshape(-1)
    ends = torch.stack(flat.aminmax()) if flat.is_floating_point() and flat.itemsize > 1 else flat[-1:]
    return torch.cat([flat[:: len(flat) // _FEW | 1], ends])


def period_of(tensor: Tensor) -> torch.Tensor:
    """The elements that a huge tensor repeats."""
    return values_of(replace(tensor, shape=(_PERIOD,)))


def with_values(tensor: Tensor, values: torch.Tensor) -> Tensor:
    """The description with these exact elements, in their shape and dtype."""
    flat = values.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    exact = replace(
        tensor, shape=tuple(values.shape), dtype=values.dtype, values=flat.view(torch.uint8).numpy().tobytes()
    )
    return exact if exact.shape == tensor.shape else exact.laid_out("contiguous" if tensor.given else tensor.layout)


def allows(domain: Domain, values: torch.Tensor) -> bool:
    """Whether a generator could have promised these values to the operator."""
    if domain == ANY:
        return True
    numbers = values.abs() if values.is_complex() else values.double()
    inside = (numbers >= domain.low) & (numbers <= domain.high)
    for value in domain.also:
        inside |= numbers == value
    return not (
        domain.structure is not None
        or (domain.strict and not inside.all())
        or (domain.nonzero and (numbers == 0).any())
        or (domain.finite and not numbers.isfinite().all())
    )


def _draw(tensor: Tensor, drawn: Drawn) -> torch.Tensor:
    domain, recipe = tensor.domain, drawn.recipe
    precision = torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32
    dice = Dice(tensor.shape, torch.Generator().manual_seed(drawn.seed), precision)
    # PyTorch does not define complex results near overflow or at infinity.
    mild = domain.mild or tensor.dtype.is_complex or domain.structure not in (None, "sorted", "increasing")
    if (mild and recipe in recipes.EXTREME) or ((domain.finite or domain.strict) and recipe in recipes.NON_FINITE):
        recipe = "normal"
    if recipe == "normal" and tensor.dtype == precision and domain == ANY:
        # The commonest draw by far needs no trip through float64.
        return dice.digits()
    if tensor.dtype == torch.bool:
        values = recipes.booleans(recipe, dice) | domain.nonzero
    elif tensor.inexact:
        values = _floating(recipe, dice, tensor.dtype, domain)
    else:
        values = _integral(recipe, dice, tensor.dtype, domain)
    if domain.structure:
        values = STRUCTURES[domain.structure](values, dice, domain)
    if domain.also and (recipe != "normal" or dice.one(2)):
        special = dice.among(*domain.also, dtype=values.dtype)
        values = special if recipe in ("constant", "masked") else dice.sprinkle(values, special)
    return values


def _floating(recipe: str, dice: Dice, dtype: torch.dtype, domain: Domain) -> torch.Tensor:
    info = recipes.range_of(dtype)
    values = recipes.FLOATING[recipe](dice, info)
    if dtype.is_complex:
        return torch.complex(values + ((values == 0) & domain.nonzero), recipes.FLOATING[recipe](dice, info))
    if domain.strict or recipe not in _LEAVE_SOFT_BOUNDS:
        values = _fold(values, domain.low, domain.high)
    return values.masked_fill(values.to(dtype).double() == 0, min(domain.high, 1)) if domain.nonzero else values


def _fold(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """Bring strays inside the bounds. Huge values end near a bound, where the trouble is."""
    if low == -math.inf and high == math.inf:
        return values
    if high == math.inf:
        folded = low + values.abs()
    elif low == -math.inf:
        folded = high - values.abs()
    else:
        folded = low + (high - low) * (0.5 + 0.5 * values / (1 + values.abs()))
    return torch.where((values >= low) & (values <= high), values, folded)


def _integral(recipe: str, dice: Dice, dtype: torch.dtype, domain: Domain) -> torch.Tensor:
    info = torch.iinfo(dtype)
    bounded = domain.strict or recipe not in _LEAVE_SOFT_BOUNDS
    low = max(math.ceil(domain.low), info.min) if bounded and domain.low > -math.inf else info.min
    high = min(math.floor(domain.high), info.max) if bounded and domain.high < math.inf else info.max
    high = min(high, 2**63 - 1)
    is_index = domain.strict and domain.high < math.inf
    values = recipes.integers(
        "spread" if is_index and recipe in recipes.ORDINARY else recipe, dice, low, max(low, high)
    )
    return values.masked_fill(values == 0, 1) if domain.nonzero else values


def extreme(values: torch.Tensor) -> bool:
    """Whether any element is non-finite, or far larger or smaller than what models usually hold."""
    return bool(extreme_elements(representative(values)).any())


def extreme_elements(values: torch.Tensor) -> torch.Tensor:
    if values.dtype == torch.bool:
        return torch.zeros_like(values)
    if not (values.is_floating_point() or values.is_complex()):
        info, numbers = torch.iinfo(values.dtype), values.double()
        return (numbers == info.max) | ((numbers == info.min) & values.dtype.is_signed) | (numbers.abs() > 2**24)
    high = min(1e6, torch.finfo(values.dtype).max / 4)
    size = values.to(torch.complex128 if values.is_complex() else torch.float64).abs()
    return ~((size <= high) & ((size >= 1e-12) | (size == 0)))


def made_ordinary(tensor: Tensor, where: torch.Tensor) -> Tensor:
    """The description with middling magnitudes of its own in place of these elements, which keep their signs."""
    if tensor.domain.structure:
        return replace(tensor, values=Drawn())
    values = values_of(tensor)
    numbers = values.to(torch.complex128 if values.is_complex() else torch.float64)
    sizes = numbers[~extreme_elements(values) & (numbers != 0)][:1024].abs()
    sizes = sizes if len(sizes) else torch.tensor([0.5, 1] if tensor.inexact else [1, 9], dtype=torch.float64)
    middling = sizes.quantile(torch.linspace(0.25, 0.75, int(where.sum()), dtype=torch.float64))
    signed = middling.where(~(numbers.real[where] < 0), -middling)
    inside = _fold(signed, tensor.domain.low, tensor.domain.high)
    numbers[where] = (inside if tensor.inexact else inside.round()).to(numbers.dtype)
    return with_values(tensor, numbers.to(tensor.dtype))
