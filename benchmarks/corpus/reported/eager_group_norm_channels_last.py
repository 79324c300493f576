"""group_norm of data with a large mean is accurate for contiguous input. The channels_last kernel
takes the variance as E[x^2] - E[x]^2, which cancels and gives a wrong scale or NaN."""

import torch

TARGET = "eager"
KIND = "value"
OPS = ["torch.nn.functional.group_norm"]


def fn(x):
    return torch.nn.functional.group_norm(x, 2)


def make_inputs():
    g = torch.Generator().manual_seed(73)
    return ((torch.randn(2, 4, 6, 6, generator=g) + 2000).contiguous(memory_format=torch.channels_last),)


def reference(x):
    return torch.nn.functional.group_norm(x.double().contiguous(), 2).float()
