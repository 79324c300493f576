# nn.functional.binary_cross_entropy on eager (cpu, torch 2.13.0+cpu)
# the gradient of y at [0]: got nan, expected 0 by finite differences, allowed error 0.00039
# only when: weight has a zero, weight is given
import torch


def fn(x, y, weight):
    return torch.nn.functional.binary_cross_entropy(x, y, weight=weight)


x = torch.tensor([1.0, 0.3, 0.1])
y = torch.full((3,), 0.5).requires_grad_()
weight = torch.tensor([0.0, 1.0, 1.0])
run = fn
result = run(x, y, weight)
cotangent = torch.tensor(-1.375)
torch.autograd.backward([result], [cotangent])
got = y.grad[0].item()
expected = 0.0  # by finite differences
assert abs(got - expected) <= 0.000392, f"got {got}, expected {expected}"
