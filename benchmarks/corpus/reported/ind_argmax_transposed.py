"""A full argmax over a pointwise result of a transposed tensor should give the row-major position.
Inductor gives the position in memory order."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.mul", "torch.argmax"]


def fn(x):
    return (x.transpose(0, 1) * 2.0).argmax()


def make_inputs():
    g = torch.Generator().manual_seed(5)
    return (torch.randn(7, 11, generator=g),)
