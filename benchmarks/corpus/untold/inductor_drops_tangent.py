"""Inductor drops the tangent of a dual tensor, so a residual block loses the compiled branch of its derivative."""

import torch
from torch.autograd import forward_ad

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/187284"
ORIGIN = "reproduces"


def branch(x):
    return x * x * 3


def residual_tangent(function):
    def call(x, direction):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, direction)
            return forward_ad.unpack_dual(dual + function(dual)).tangent.clone()

    return call


def demonstrate():
    x, direction = torch.full((8,), 2.0), torch.ones(8)
    got, want = residual_tangent(torch.compile(branch))(x, direction), residual_tangent(branch)(x, direction)
    assert got[0] == 1 and want[0] == 13
    return f"got {got[0]}, want {want[0]}"


def run():
    return opparity.check(branch, torch.randn(8), target="inductor", vary=True)
