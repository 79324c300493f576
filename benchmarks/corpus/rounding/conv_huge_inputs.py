"""Not a bug: with very large inputs the absolute tolerance means nothing, and outputs where terms
cancel show the changed order of addition."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.nn.functional.conv2d"]


def fn(x, w):
    return torch.nn.functional.conv2d(x, w, padding=1)


def make_inputs():
    g = torch.Generator().manual_seed(79)
    return torch.randn(1, 24, 12, 12, generator=g) * 1e9, torch.randn(16, 24, 3, 3, generator=g)
