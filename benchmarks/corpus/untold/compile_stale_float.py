"""A Python float that changes from call to call goes stale in Inductor's cached graph from the third value on."""

import torch
import torch.nn.functional as F

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/197889"
ORIGIN = "reproduces"


def loss(x, y, width):
    return F.huber_loss(x * width, y, reduction="none", delta=width + 0.125)


def inputs():
    return torch.linspace(-6, 6, 10), torch.linspace(2, -1, 10)


def warmed():
    compiled = torch.compile(loss)
    for width in (0.5, 0.75):
        compiled(*inputs(), width)
    return compiled


def demonstrate():
    got, want = warmed()(*inputs(), 3.0), loss(*inputs(), 3.0)
    assert (got - want).abs().max() > 1
    return f"got {got[0]:.4f}, want {want[0]:.4f}"


def run():
    return opparity.check(loss, *inputs(), 0.5, target="inductor", vary=True)
