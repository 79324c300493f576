"""A graph compiled for separate inputs is reused for overlapping ones, so a write to one is not seen in the other."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/139789"
ORIGIN = "reproduces"


def bump_and_multiply(a, b):
    a.add_(1)
    return a * b


def overlapping():
    memory = torch.arange(9.0)
    return memory[:6], memory[3:]


def warmed():
    compiled = torch.compile(bump_and_multiply, backend="aot_eager")
    compiled(torch.ones(6), torch.ones(6))
    return compiled


def demonstrate():
    got, want = warmed()(*overlapping()), bump_and_multiply(*overlapping())
    assert got[0] == 3 and want[0] == 4
    return f"got {got[0]}, want {want[0]}"


def run():
    return opparity.check(bump_and_multiply, torch.randn(6), torch.randn(6), target="compile:aot_eager", vary=True)
