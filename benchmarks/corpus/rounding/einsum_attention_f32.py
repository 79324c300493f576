"""Not a bug: attention with large scores magnifies float32 rounding in eager and Inductor alike."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.einsum", "torch.softmax"]


def fn(x, wq, wk, wv):
    q, k, v = (torch.einsum("bsd,hde->bhse", x, w) for w in (wq, wk, wv))
    return torch.softmax(q @ k.transpose(-2, -1) / 24**0.5, dim=-1) @ v


def make_inputs():
    g = torch.Generator().manual_seed(92)
    return (torch.randn(2, 18, 40, generator=g), *(torch.randn(3, 40, 24, generator=g) for _ in range(3)))
