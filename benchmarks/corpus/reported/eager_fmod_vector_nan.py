"""When a/b overflows float32, fmod is still a small finite number, and short tensors get it. The
vectorised kernel used for longer tensors returns NaN."""

import torch

TARGET = "eager"
KIND = "value"
OPS = ["torch.fmod"]


def fn(a, b):
    return torch.fmod(a, b)


def make_inputs():
    g = torch.Generator().manual_seed(65)
    return (torch.rand(35, generator=g) + 1) * 1e36, torch.full((35,), 3e-4)


def reference(a, b):
    return torch.fmod(a.double(), b.double()).float()
