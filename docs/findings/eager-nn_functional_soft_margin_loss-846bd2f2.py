# nn.functional.soft_margin_loss on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [3]: got nan, expected -0.09375, allowed error 0.00057
# only when: float16, |x| > 11, 4 or more elements
import torch


def fn(x, y):
    return torch.nn.functional.soft_margin_loss(x, y)


x = torch.full((4,), -20.0, dtype=torch.float16).requires_grad_()
y = torch.tensor([-1.0, -1.0, -1.0, 1.0], dtype=torch.float16)
run = fn
result = run(x, y)
cotangent = torch.tensor(0.375, dtype=torch.float16)
torch.autograd.backward([result], [cotangent])
got = x.grad[3].item()
expected = -0.09374999980676685  # in float64
assert abs(got - expected) <= 0.000573, f"got {got}, expected {expected}"
