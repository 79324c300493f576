"""relu after a clamp to a negative range is 0 everywhere. The exported model returns the negative
upper bound."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.clamp", "torch.relu"]


def fn(x):
    return torch.relu(torch.clamp(x, -3.0, -1.0))


def make_inputs():
    g = torch.Generator().manual_seed(95)
    return (torch.randn(7, generator=g),)
