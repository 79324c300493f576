"""acosh of a float32 near 1e24 is about 56. The vectorised Inductor kernel overflows to inf."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.acosh"]


def fn(x):
    return torch.acosh(x)


def make_inputs():
    g = torch.Generator().manual_seed(9)
    return ((torch.rand(20, generator=g) + 1) * 1e24,)
