# ldexp on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got -0, expected -0.1875 by finite differences, allowed error 0.00019
# only when: float32 with int32, y is negative
import torch


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.tensor([1.0]).requires_grad_()
y = torch.tensor([-1], dtype=torch.int32)
run = fn
result = run(x, y)
cotangent = torch.tensor([-0.375])
torch.autograd.backward([result], [cotangent])
got = x.grad[0].item()
expected = -0.1874999999968746  # by finite differences
assert abs(got - expected) <= 0.000189, f"got {got}, expected {expected}"
