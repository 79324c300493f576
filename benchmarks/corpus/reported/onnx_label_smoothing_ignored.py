"""cross_entropy with label_smoothing should mix in the uniform target. The exported model gives a
different loss."""

import torch

TARGET = "onnxruntime"
KIND = "value"
OPS = ["torch.nn.functional.cross_entropy"]


def fn(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.25)


def make_inputs():
    g = torch.Generator().manual_seed(66)
    return torch.randn(5, 4, generator=g), torch.tensor([0, 3, 1, 1, 2])
