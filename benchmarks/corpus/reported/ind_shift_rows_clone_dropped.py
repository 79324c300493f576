"""Moving rows down through a clone should keep each old row. Inductor drops the clone and copies over
overlapping memory, repeating the first rows."""

import torch

TARGET = "inductor"
KIND = "mutation"
OPS = ["torch.Tensor.copy_", "torch.clone"]


def fn(queue):
    queue[2:].copy_(queue[:-2].clone())
    return queue


def make_inputs():
    g = torch.Generator().manual_seed(65)
    return (torch.randn(9, 5, generator=g),)
