"""Not a bug: eager rounds a bfloat16 sum before it meets a float32 tensor, Inductor keeps it in
float32 and ends up nearer the float64 result."""

import torch

TARGET = "inductor"
KIND = "value"
OPS = ["torch.add", "torch.Tensor.to"]


def fn(a, b, scale):
    return (a + b) * scale


def make_inputs():
    g = torch.Generator().manual_seed(8)
    return (
        torch.randn(9, 33, generator=g).bfloat16(),
        torch.randn(9, 33, generator=g).bfloat16(),
        torch.randn(33, generator=g),
    )
