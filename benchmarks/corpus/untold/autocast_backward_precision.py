"""Called under autocast, a compiled float32 island runs its backward in half precision, and its gradient overflows."""

import torch

import opparity

WANT = "fail"
URL = "https://github.com/pytorch/pytorch/issues/153044"  # also 179804
ORIGIN = "reproduces"


def float32_head(x, weight):
    with torch.autocast("cpu", enabled=False):
        return x.float() @ weight


def under_autocast(function, dtype):
    def call(x, weight):
        with torch.autocast("cpu", dtype=dtype):
            return function(x, weight)

    return call


def demonstrate():
    x, weight = torch.full((4, 8), 3.0), torch.randn(8, 2, requires_grad=True)
    gradients = []
    for function in (torch.compile(float32_head, backend="aot_eager"), float32_head):
        y = under_autocast(function, torch.float16)(x, weight)
        gradients.append(torch.autograd.grad(y.sum() * 8192, weight)[0][0, 0])
    assert gradients[0].isinf() and gradients[1] == 98304
    return f"got {gradients[0]}, want {gradients[1]}"


def run():
    """This user trains under autocast, so checks under it."""
    with torch.autocast("cpu", dtype=torch.float16):
        return opparity.check(float32_head, torch.randn(4, 8), torch.randn(8, 2), target="compile:aot_eager", vary=True)
