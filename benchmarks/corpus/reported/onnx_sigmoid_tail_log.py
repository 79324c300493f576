"""sigmoid of -17 to -25 is a tiny positive number, so its log is close to the input. ONNX Runtime
returns 0 or a value off by a large factor, and the log is -inf or wrong."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.sigmoid", "torch.log"]


def fn(x):
    return torch.log(torch.sigmoid(x))


def make_inputs():
    g = torch.Generator().manual_seed(1)
    return (-17 - torch.rand(12, generator=g) * 8,)
