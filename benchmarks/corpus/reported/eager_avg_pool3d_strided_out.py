"""avg_pool3d should fill a non-contiguous out= tensor with the usual result. It writes as if the
tensor were contiguous."""

import torch

TARGET = "eager"
KIND = "value"
OPS = ["torch.nn.functional.avg_pool3d"]


def fn(x):
    out = x.new_zeros(2, 2, 2, 3, 4)[..., ::2]
    torch.nn.functional.avg_pool3d(x, 2, out=out)
    return out


def make_inputs():
    g = torch.Generator().manual_seed(89)
    return (torch.randn(2, 2, 4, 6, 4, generator=g),)


def reference(x):
    return torch.nn.functional.avg_pool3d(x, 2)
