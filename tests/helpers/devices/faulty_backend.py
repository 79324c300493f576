"""A compile backend that runs Dynamo's graph as it is, apart from the faults in `PLANTED`, and a network to hit.

A fault is tied to the length of the last axis, as a kernel's often is. Each block of `Tapered` has lengths
of its own, so a length picks out one module.
"""

import torch
import torch.nn.functional as F
from torch import nn

PLANTED = {}
"""From a fault's name to the lengths at which it strikes."""


class _SteepSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.sigmoid())
        return y

    @staticmethod
    def backward(context, gradient):
        (y,) = context.saved_tensors
        return gradient * y * (1 - y) * 1.02


def _fused(node):
    """A tanh whose only reader is a multiplication."""
    readers = list(node.users)
    return node.target is torch.tanh and len(readers) == 1 and "mul" in str(readers[0].target)


FAULTS = {
    "gelu": (lambda node: node.target is F.gelu, lambda x, **_: F.gelu(x, approximate="tanh")),
    "epsilon": (
        lambda node: node.target is F.layer_norm,
        lambda x, shape, weight=None, bias=None, eps=None: F.layer_norm(x, shape, weight, bias, 1e-3),
    ),
    "backward": (lambda node: node.target is torch.sigmoid, _SteepSigmoid.apply),
    "fusion": (_fused, lambda x: x.tanh() * 1.01),
    "nan": (lambda node: node.target is F.gelu, lambda x, **_: F.gelu(x) * x.sqrt() / x.sqrt()),
}


@torch._dynamo.register_backend
def faulty(graph, _):
    for node in graph.graph.nodes:
        for name, lengths in PLANTED.items():
            matches, instead = FAULTS[name]
            if matches(node) and node.meta["example_value"].size(-1) in lengths:
                node.target = instead
    return lambda *tensors: torch.fx.Interpreter(graph).run(*tensors)


class Gate(nn.Module):
    def forward(self, x):
        return torch.tanh(x) * x


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.up, self.norm, self.act = nn.Linear(inputs, width), nn.LayerNorm(width), nn.GELU()
        self.gate, self.squash, self.down = Gate(), nn.Sigmoid(), nn.Linear(width, inputs)

    def forward(self, x):
        inner = self.act(self.norm(self.up(x)))
        return x + self.down(self.gate(inner) + self.squash(inner))


class Tapered(nn.Module):
    def __init__(self, widths, inputs=8):
        super().__init__()
        self.blocks = nn.ModuleList(Block(inputs, width) for width in widths)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


HOMES = {"gelu": "act", "epsilon": "norm", "backward": "squash", "fusion": "gate", "nan": "act"}
"""The module of a block in which each fault lands."""
