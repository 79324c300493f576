"""Pointwise functions of one tensor."""

from collections.abc import Sequence
from typing import Any, Unpack

from opparity._cases.case import Domain
from opparity._cases.draw import ANY, Arguments, Draw, at_least, between, call
from opparity._catalog.op import Options, declare


def unary(
    names: str, domain: Domain = ANY, keywords: dict[str, Sequence[Any]] | None = None, **options: Unpack[Options]
) -> None:
    """Declare pointwise functions of one tensor. `keywords` lists the values of each optional argument."""

    def generate(d: Draw) -> Arguments:
        return call(d.tensor(d.shape(), domain), **{key: d.maybe(*values) for key, values in (keywords or {}).items()})

    declare(names, generate, **options)


unary("abs neg exp expm1 sin cos tanh sigmoid floor erf")
unary("log sqrt rsqrt", at_least(0))
unary("log1p", at_least(-1))
unary("acosh", at_least(1))
unary("atanh", between(-1, 1))
unary("round", keywords={"decimals": (0, 1, 3, -1)})
