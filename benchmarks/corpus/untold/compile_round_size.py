"""round(size, -1) does nothing once the size is symbolic, which default torch.compile makes it at the second shape."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/198064"
ORIGIN = "reproduces"


def bucketed_mean(x):
    return x.sum(0) / round(x.shape[0], -1)


def demonstrate():
    compiled = torch.compile(bucketed_mean, backend="aot_eager")
    assert compiled(torch.ones(32, 4))[0] == bucketed_mean(torch.ones(32, 4))[0]
    got, want = compiled(torch.ones(24, 4))[0], bucketed_mean(torch.ones(24, 4))[0]
    assert abs(got - want) > 0.1
    return f"got {got:.4f}, want {want:.4f}"


def run():
    return opparity.check(bucketed_mean, torch.randn(32, 4), target="compile:aot_eager", vary=True)
