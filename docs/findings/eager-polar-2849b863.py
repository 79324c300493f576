# polar on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got 0, expected 0.248014 by finite differences, allowed error 0.00025
# only when: x has a zero
import torch


def fn(x, y):
    return torch.polar(x, y)


x = torch.tensor([0.0]).requires_grad_()
y = torch.tensor([1.0])
run = fn
result = run(x, y)
cotangent = torch.tensor([complex(-0.125, 0.375)])
torch.autograd.backward([result], [cotangent])
got = x.grad[0].item()
expected = 0.24801383106944375  # by finite differences
assert abs(got - expected) <= 0.000252, f"got {got}, expected {expected}"
