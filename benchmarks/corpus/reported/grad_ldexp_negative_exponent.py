"""The derivative of ldexp(m, e) in m is 2**e. For negative integer e eager returns 0."""

import torch

TARGET = "eager"
KIND = "gradient"
OPS = ["torch.ldexp"]


def fn(m, e):
    return torch.ldexp(m, e)


def make_inputs():
    g = torch.Generator().manual_seed(62)
    return torch.randn(6, generator=g, dtype=torch.float64).requires_grad_(), torch.tensor([3, -2, 0, -4, 1, -1])
