# as_strided_scatter on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0]: got -0.625, expected 0 by finite differences, allowed error 0.00063
# always: no simpler call that was tried passes
import torch


def fn(x, y):
    return torch.as_strided_scatter(x, y, (), ())


x = torch.tensor([-0.06738138]).requires_grad_()
y = torch.tensor(4.8279924)
run = fn
result = run(x, y)
cotangent = torch.tensor([-0.625])
torch.autograd.backward([result], [cotangent])
got = x.grad[0].item()
expected = 0.0  # by finite differences
assert abs(got - expected) <= 0.000633, f"got {got}, expected {expected}"
