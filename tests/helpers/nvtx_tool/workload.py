"""An ordinary script, which knows nothing of being annotated. Its first argument is the folder of the tests."""

import contextlib
import sys

import nvtx
import torch
from torch.profiler import record_function

sys.path.insert(0, sys.argv[1])
from functional_calls import NAMES, references


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LeakyReLU(0.25))
x = torch.ones(3, 4).t()
with nvtx.annotate("model"):
    with nvtx.annotate("layer:outer"), record_function("inner"):
        y = Doubled.apply(model(x))  # the forward line
    y.sum().backward()

with nvtx.annotate("raises"), contextlib.suppress(RuntimeError), record_function("failing"):
    torch.mm(x, x)

# The simplest call of a dropout may do nothing.
for name, dtype, reference in [*references(1), *references(6, [name for name in NAMES if "dropout" in name])]:
    with nvtx.annotate(f"{name} {dtype} {id(reference)}"):
        reference.run(0)

record_function("left open").__enter__()
