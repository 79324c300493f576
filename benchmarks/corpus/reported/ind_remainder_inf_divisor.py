"""The remainder of a positive number by +inf is that number. The vectorised Inductor kernel returns
NaN."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.remainder"]


def fn(a, b):
    return torch.remainder(a, b)


def make_inputs():
    g = torch.Generator().manual_seed(17)
    b = torch.rand(24, generator=g) + 1
    b[5] = float("inf")
    return torch.rand(24, generator=g) * 9 + 1, b
