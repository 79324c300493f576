"""With ceil_mode the last window overhangs the input and is averaged over fewer cells. The compiled
backward divides by the full kernel area, so edge gradients are too small."""

import torch

TARGET = "inductor"
KIND = "gradient"
OPS = ["torch.nn.functional.avg_pool2d"]


def fn(x):
    return torch.nn.functional.avg_pool2d(x, 3, stride=2, ceil_mode=True)


def make_inputs():
    g = torch.Generator().manual_seed(51)
    return (torch.randn(1, 2, 6, 8, generator=g).requires_grad_(),)
