"""When the quotient is beyond 2**24 the exact remainder is still well defined and eager returns it.
The vectorised Inductor kernel computes a - floor(a/b)*b and returns 0 or a value outside [0, b)."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.remainder"]


def fn(a, b):
    return torch.remainder(a, b)


def make_inputs():
    g = torch.Generator().manual_seed(53)
    return (torch.rand(24, generator=g) + 1) * 1e10, torch.full((24,), 7.0)
