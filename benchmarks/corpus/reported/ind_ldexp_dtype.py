"""A float16 mantissa with a float32 exponent promotes to float32 in eager. Inductor returns float16."""

import torch

TARGET = "inductor"
KIND = "dtype"
OPS = ["torch.ldexp"]


def fn(m, e):
    return torch.ldexp(m, e)


def make_inputs():
    g = torch.Generator().manual_seed(44)
    return torch.randn(5, 7, generator=g).half(), torch.randn(5, 7, generator=g)
