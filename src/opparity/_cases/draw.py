"""What an operator's generator works with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, TypeVar

import torch

from opparity._cases.case import ANY, Construction, Domain, Program, Tensor
from opparity._cases.choosers import Chooser
from opparity._cases.values import with_values

Option = TypeVar("Option")


class _Omit:
    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "OMIT"


OMIT: Final[Any] = _Omit()
"""A keyword that is left out of the call. It is falsy, so `stride or 1` gives the value in effect."""


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: dict[str, Tensor] = field(default_factory=dict)
    construction: Construction | None = None
    program: Program | None = None


def call(*args: Any, **kwargs: Any) -> Arguments:
    """A generator's result: required arguments by position, optional ones by keyword."""
    return Arguments(args, {name: value for name, value in kwargs.items() if value is not OMIT})


class Draw:
    """Decisions for one call. List options simplest first: the shrinker moves towards the front.

    A generator settles shapes and arguments only. Values, layouts, gradients, forms and which
    axis is long or empty are added afterwards.
    """

    def __init__(
        self, chooser: Chooser, dtype: torch.dtype, dtypes: Sequence[torch.dtype], usual: Sequence[int]
    ) -> None:
        self.dtype = dtype
        self._dtypes = dtypes
        self._chooser = chooser
        self._usual = usual
        self._shapes = 0
        self._given_share = (0, 0.3, 0.75)[chooser.pick("keywords", (3, 4, 3))]

    @property
    def floating(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def pick(self, *options: Option) -> Option:
        return options[self._chooser.pick(f"pick{len(options)}", [1] * len(options))]

    def chance(self, share: float) -> bool:
        """True in about this share of the calls."""
        return bool(self._chooser.pick("chance", (1 - share, share)))

    def maybe(self, *options: Option) -> Option:
        """The value of an optional keyword: one of the options, or `OMIT`."""
        share = self._given_share
        weights = [1 - share, *[share / len(options)] * len(options)]
        return (OMIT, *options)[self._chooser.pick(f"maybe{len(options)}", weights if share else [1])]

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high` inclusive."""
        return low + self._chooser.number("integer", 0, high - low)

    def size(self, least: int = 0, most: int = 2**32) -> int:
        """The length of an axis. With `least=0` it is sometimes empty."""
        return self._size("size", least, most)

    def shape(self, ranks: int | Sequence[int] = (1, 2, 3, 4, 0), least: int = 0, most: int = 2**32) -> tuple[int, ...]:
        options = [ranks] if isinstance(ranks, int) else list(ranks)
        self._shapes += 1
        weights = [{0: 1, 2: 4}.get(rank, 3) for rank in options]
        rank = options[self._chooser.pick(f"rank{self._shapes}", weights)]
        return tuple(self._size(f"size{self._shapes}.{axis}", least, most) for axis in range(-rank, 0))

    def broadcast(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A shape that broadcasts to this one; usually the same."""
        kind = self._chooser.pick("broadcast", (6, 1, 1, 1, 1))
        return tuple((shape, shape[-1:], (), (*shape[:-1], 1)[: len(shape)], (1, *shape[1:])[: len(shape)])[kind])

    def axis(self, ndim: int) -> int:
        """A valid `dim`, in its positive or negative spelling."""
        ndim = max(ndim, 1)
        return self.pick(-1, *range(ndim), *range(-ndim, -1)[:1])

    def axes(self, ndim: int) -> tuple[int, ...]:
        """One or more distinct axes."""
        chosen = [axis for axis in range(ndim) if self.chance(0.55)] or [-1]
        return tuple(reversed(chosen)) if self.chance(0.2) else tuple(chosen)

    def scalar(self) -> Any:
        """A Python number that suits the dtype."""
        if self.dtype == torch.bool:
            return self.pick(True, False)
        if not self.floating:
            return self.pick(2, 1, 0, 7, *((-1, -3) if self.dtype.is_signed else ()))
        return self.pick(2, 0.0, 0, 1.0, -1, 0.5, -2.5, 0.1, 3)

    def other_dtype(self) -> torch.dtype:
        """The dtype of a second operand: usually the same, sometimes one that forces a promotion."""
        others = [dtype for dtype in self._dtypes if dtype != self.dtype]
        weights = [3 * dtype.is_floating_point + (dtype in (torch.float32, torch.int64)) * 3 + 1 for dtype in others]
        if not others or not self.chance(0.3):
            return self.dtype
        return others[self._chooser.pick("other_dtype", weights)]

    def tensor(self, shape: Sequence[int], domain: Domain = ANY, dtype: torch.dtype | None = None) -> Tensor:
        return Tensor(tuple(shape), dtype or self.dtype, domain=domain)

    def indices(
        self, shape: Sequence[int], count: int, *, also: Sequence[int] = (), dtype: torch.dtype = torch.int64
    ) -> Tensor:
        """Integers from 0 to `count - 1`, with repeats, and sometimes the values in `also`."""
        return Tensor(tuple(shape), dtype, domain=Domain(0, count - 1, strict=True, also=tuple(also)))

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        """Exactly these values, such as lengths or offsets."""
        fixed = Tensor((), dtype, domain=Domain(structure="constant", grad=False))
        return with_values(fixed, torch.as_tensor(values, dtype=dtype))

    def twice(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The same tensor object as two arguments."""
        shared = replace(tensor, storage=0)
        return shared, shared

    def _size(self, kind: str, least: int, most: int) -> int:
        return self._chooser.number(kind, least, most, self._usual)


def between(low: float, high: float, **more: Any) -> Domain:
    return Domain(low, high, **more)


def at_least(low: float, **more: Any) -> Domain:
    return Domain(low, math.inf, **more)
