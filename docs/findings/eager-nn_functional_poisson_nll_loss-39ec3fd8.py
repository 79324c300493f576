# nn.functional.poisson_nll_loss on eager (cpu, torch 2.13.0+cpu)
# the gradient of y at [0]: got nan, expected 0.125 by finite differences, allowed error 0.00013
# only when: y has a zero, full=True
import torch


def fn(x, y):
    return torch.nn.functional.poisson_nll_loss(x, y, full=True)


x = torch.tensor([1.0])
y = torch.tensor([0.0]).requires_grad_()
run = fn
result = run(x, y)
cotangent = torch.tensor(-0.125)
torch.autograd.backward([result], [cotangent])
got = y.grad[0].item()
expected = 0.12500000021895613  # by finite differences
assert abs(got - expected) <= 0.000127, f"got {got}, expected {expected}"
