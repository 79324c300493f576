"""With beta=0.0 the bias must be ignored, so the result is the finite product. Inductor multiplies the
bias by zero and lets its NaN through when the left matrix has one row."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.addmm"]


def fn(bias, a, b):
    return torch.addmm(bias, a, b, beta=0.0)


def make_inputs():
    g = torch.Generator().manual_seed(49)
    bias = torch.randn(6, generator=g)
    bias[2] = float("nan")
    return bias, torch.randn(1, 5, generator=g), torch.randn(5, 6, generator=g)
