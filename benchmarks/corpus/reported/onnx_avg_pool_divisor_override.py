"""divisor_override=3 should divide each window sum by 3. The exported model ignores it and divides by
the kernel area."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.nn.functional.avg_pool2d"]


def fn(x):
    return torch.nn.functional.avg_pool2d(x, 2, divisor_override=3)


def make_inputs():
    g = torch.Generator().manual_seed(22)
    return (torch.randn(1, 2, 6, 4, generator=g),)
