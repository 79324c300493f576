"""An in-place foreach op whose operand is a flip of its target should see the old values. Inductor
reads the target while writing it, so half the rows are wrong."""

import torch

TARGET = "inductor"
KIND = "mutation"
OPS = ["torch._foreach_mul_", "torch.flip"]


def fn(t):
    torch._foreach_mul_([t], [t.flip(0)])
    return t


def make_inputs():
    g = torch.Generator().manual_seed(11)
    return (torch.randn(6, 11, generator=g),)
