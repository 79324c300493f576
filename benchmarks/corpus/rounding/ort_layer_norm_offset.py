"""Not a bug: ONNX Runtime and eager round the row mean differently, which shows when the mean is large
beside the spread."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.nn.functional.layer_norm"]


def fn(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def make_inputs():
    g = torch.Generator().manual_seed(27)
    return (torch.randn(24, 20, generator=g) + 150,)
