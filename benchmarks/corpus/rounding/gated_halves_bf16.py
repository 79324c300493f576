"""Not a bug: eager rounds the bfloat16 products before adding the halves, Inductor does not, which
shows where they cancel."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.mul", "torch.chunk", "torch.add"]


def fn(u, v):
    left, right = (u * v).chunk(2, dim=1)
    return left + right


def make_inputs():
    g = torch.Generator().manual_seed(4)
    return torch.randn(20, 64, generator=g).bfloat16(), torch.randn(20, 64, generator=g).bfloat16()
