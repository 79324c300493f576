"""The assertions that export leaves in a graph. Each is given a claim that holds, and must let the program go on."""

from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.op import REAL
from opparity._catalog.written import Function, kernel

_MESSAGE = "it holds"


def _true(d: Draw, *rest: Any) -> Arguments:
    return call(d.tensor(d.pick((), (1,), (1, 1)), Domain(nonzero=True, mild=True, grad=False)), *rest)


def _metadata(d: Draw) -> Arguments:
    x = d.tensor(d.shape(), Domain(grad=False))
    return call(x, x.shape, layout=d.maybe(torch.strided))


def _bounded(d: Draw) -> Arguments:
    size = d.size(0, 1000)
    return call(*_true(d).args, size, min=d.integer(0, size), max=size + d.pick(3, 100))


def _on_a_tensor(check: Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    check(x, *args, **kwargs)
    return x.clone()


def _on_a_number(check: Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    check(*args, **kwargs)
    return x.clone()


kernel("_assert_async", _true, _on_a_tensor, REAL)
kernel("_assert_async.msg", lambda d: _true(d, _MESSAGE), _on_a_tensor, REAL)
kernel("_assert_tensor_metadata", _metadata, _on_a_tensor, REAL)
kernel("_assert_scalar", lambda d: _true(d, d.pick(True, 1), _MESSAGE), _on_a_number)
kernel("sym_constrain_range sym_constrain_range_for_size", _bounded, _on_a_number)
