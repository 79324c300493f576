"""An int64 sum is exact in eager. ONNX Runtime loses the low bits above 2**53."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.sum"]


def fn(x):
    return x.sum()


def make_inputs():
    g = torch.Generator().manual_seed(31)
    return (torch.randint(2**55, 2**57, (6,), generator=g),)
