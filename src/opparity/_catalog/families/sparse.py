"""Operators on sparse tensors. A case holds dense ones, and each entry converts them to COO or CSR and back."""

from collections.abc import Callable
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import FLOATS, declare

_FINITE = Domain(finite=True, mild=True, grad=False, also=(0.0,))
"""A stored zero times an infinity is NaN and an absent one is not, and gradients exist only for stored elements."""
_LIMITS = dict.fromkeys(("jvp", "vmap", "autocast", "errors"), "sparse tensors take no transform, and check little")


def _through(function: Callable[..., Any], layout: torch.layout, count: int) -> Callable[..., Any]:
    def sparse(*args: Any) -> torch.Tensor:
        thinned = [torch.where(x.abs() < 0.5, 0, x).to_sparse(layout=layout) for x in args[:count]]
        return function(*thinned, *args[count:]).to_dense()

    return sparse


def _one(d: Draw) -> Arguments:
    return call(d.tensor(d.shape(2, least=1, most=130), _FINITE))


def _along_an_axis(d: Draw) -> Arguments:
    return call(*_one(d).args, d.pick(1, 0))


def _two(d: Draw) -> Arguments:
    (first,) = _one(d).args
    return call(first, d.tensor(first.shape, _FINITE))


def _product(d: Draw) -> Arguments:
    (first,) = _one(d).args
    return call(first, d.tensor((first.shape[1], d.size(1, 130)), _FINITE))


_BOTH = {"coo": torch.sparse_coo, "csr": torch.sparse_csr}
_OPERATORS: list[tuple[str, Callable[..., Any], Callable[[Draw], Arguments], int, str]] = [
    ("to_dense", torch.clone, _one, 1, "coo csr"),
    ("t", torch.t, _one, 1, "coo csr"),
    ("tanh", torch.tanh, _one, 1, "coo csr"),
    ("sum", torch.sparse.sum, _along_an_axis, 1, "coo"),
    ("softmax", torch.sparse.softmax, _along_an_axis, 1, "coo"),
    ("log_softmax", torch.sparse.log_softmax, _along_an_axis, 1, "coo"),
    ("add", torch.add, _two, 2, "coo csr"),
    ("mul", torch.mul, _two, 2, "coo csr"),
    ("mm", torch.sparse.mm, _product, 1, "coo csr"),
    ("mm_sparse", torch.sparse.mm, _product, 2, "coo"),
]
for _name, _function, _generate, _count, _layouts in _OPERATORS:
    for _layout in _layouts.split():
        _fn = _through(_function, _BOTH[_layout], _count)
        declare(f"sparse_{_layout}.{_name}", _generate, fn=_fn, dtypes=FLOATS, limits=_LIMITS, family="sparse")
