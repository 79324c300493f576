"""The maximum of a row that holds a NaN is NaN. ONNX Runtime skips the NaN, depending on where it
sits."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.amax"]


def fn(x):
    return torch.amax(x, dim=1)


def make_inputs():
    g = torch.Generator().manual_seed(88)
    x = torch.randn(5, 6, generator=g)
    x.diagonal().fill_(float("nan"))
    return (x,)
