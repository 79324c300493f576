"""Negating abs of a uint8 tensor wraps modulo 256, so the sum is positive. Inductor widens to a signed
int in abs and sums negative numbers."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.abs", "torch.neg", "torch.cat", "torch.sum"]


def fn(x):
    wrapped = torch.neg(torch.abs(x))
    return torch.cat((wrapped, wrapped)).sum()


def make_inputs():
    g = torch.Generator().manual_seed(30)
    return (torch.randint(1, 255, (3,), generator=g, dtype=torch.uint8),)
