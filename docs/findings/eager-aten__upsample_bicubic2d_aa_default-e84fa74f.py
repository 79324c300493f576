# aten._upsample_bicubic2d_aa.default on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0, 0, 0]: got 1.60724, expected 1.91842 by finite differences, allowed error 0.0019
# only when: x.shape[2] is 2 or more
import torch


def fn(x):
    return torch.ops.aten._upsample_bicubic2d_aa.default(x, (3, 1), False)


x = torch.ones((1, 1, 2, 1)).requires_grad_()
run = fn
result = run(x)
cotangent = torch.tensor([[[[1.6], [-0.15], [0.35]]]])
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0, 0, 0].item()
expected = 1.9184210653656446  # by finite differences
assert abs(got - expected) <= 0.00194, f"got {got}, expected {expected}"
