"""The gradient of det is the cofactor matrix, which is not zero for a matrix one short of full rank.
Eager returns zeros."""

import torch

TARGET = "eager"
KIND = "gradient"
OPS = ["torch.linalg.det"]


def fn(m):
    return torch.linalg.det(m)


def make_inputs():
    g = torch.Generator().manual_seed(44)
    m = torch.randn(3, 3, generator=g, dtype=torch.float64)
    m[:, 1] = 0.0
    return (m.requires_grad_(),)
