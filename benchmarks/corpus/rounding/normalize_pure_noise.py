"""Not a bug: the mean of a normalised image is zero apart from rounding, and normalize scales that
noise up to order 1. Eager and Inductor are both unrelated to the float64 result."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.nn.functional.instance_norm", "torch.nn.functional.normalize"]


def fn(x):
    return torch.nn.functional.normalize(torch.nn.functional.instance_norm(x).mean(dim=(2, 3)), dim=0)


def make_inputs():
    g = torch.Generator().manual_seed(19)
    return (torch.randn(4, 5, 9, 9, generator=g),)
