"""Not a bug: float32 sums with cancellation depend on the order of addition."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.sum"]


def fn(x, w):
    return (x * w).sum(dim=1)


def make_inputs():
    g = torch.Generator().manual_seed(48)
    return torch.randn(64, 500, generator=g) * 20, torch.randn(500, generator=g)
