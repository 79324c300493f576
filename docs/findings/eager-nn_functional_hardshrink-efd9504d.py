# nn.functional.hardshrink on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got 0, expected -0.625 by finite differences, allowed error 0.00063
# only when: x has a zero, lambd=0
import torch


def fn(x):
    return torch.nn.functional.hardshrink(x, lambd=0)


x = torch.tensor([-0.0]).requires_grad_()
run = fn
result = run(x)
cotangent = torch.tensor([-0.625])
torch.autograd.backward([result], [cotangent])
got = x.grad[0].item()
expected = -0.625  # by finite differences
assert abs(got - expected) <= 0.000633, f"got {got}, expected {expected}"
