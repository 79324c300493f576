"""Not a bug: inverting an ill-conditioned matrix magnifies last-bit differences of the resize. Eager
and Inductor are about equally far from float64."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.nn.functional.interpolate", "torch.linalg.inv"]


def fn(x):
    return torch.linalg.inv(torch.nn.functional.interpolate(x, size=(20, 20), mode="bilinear", align_corners=True))


def make_inputs():
    g = torch.Generator().manual_seed(6)
    return (torch.randn(2, 3, 27, 27, generator=g),)
