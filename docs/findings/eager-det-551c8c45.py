# det on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0]: got -0, expected -0.625 by finite differences, allowed error 0.00063
# only when: x has ties, 4 or more elements
import torch


def fn(x):
    return torch.det(x)


x = torch.ones((2, 2)).requires_grad_()
run = fn
result = run(x)
cotangent = torch.tensor(-0.625)
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0].item()
expected = -0.6250000000196911  # by finite differences
assert abs(got - expected) <= 0.000631, f"got {got}, expected {expected}"
