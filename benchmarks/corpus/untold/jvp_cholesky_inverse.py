"""The forward-mode derivative of cholesky_inverse is wrong for a factor that is not diagonal; the backward is right."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/196682"
ORIGIN = "reproduces"


def tangent(function):
    return lambda factor, direction: torch.func.jvp(lambda f: function(f.tril()), (factor,), (direction,))[1]


def inputs():
    factor = torch.tensor([[2.0, 0, 0], [0.5, 1.5, 0], [-1, 0.75, 3]], dtype=torch.float64)
    return factor, torch.ones_like(factor)


def demonstrate():
    factor, direction = inputs()
    got = tangent(torch.cholesky_inverse)(factor, direction)
    step = 1e-6 * direction.tril()
    want = (torch.cholesky_inverse(factor + step) - torch.cholesky_inverse(factor - step)) / 2e-6
    assert (got - want).abs().max() > 0.01
    return f"got {got[0, 0]:.4f}, want {want[0, 0]:.4f}"


def run():
    return opparity.check_op(torch.cholesky_inverse, dtypes=[torch.float64], cases=100)
