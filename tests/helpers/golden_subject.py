"""The subject file whose golden is in goldens_v1."""

from typing import NamedTuple

import torch
from torch import nn


class Batch(NamedTuple):
    features: torch.Tensor
    scale: float


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, batch, mode):
        logits = self.norm(self.linear(batch.features)) * batch.scale
        return {"scores": logits.softmax(1), "best": logits.argmax(1), "mode": mode}


fn = Head()


def make_inputs():
    return Batch(torch.randn(4, 9).t()[2:], 2.0), "train"
