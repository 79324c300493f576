# linalg.matrix_norm on inductor (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0]: got nan, expected 0, allowed error 1.5e-36 (4 of 4 elements)
# only when: bfloat16, ord=1, x has 4 or more elements
import torch


def fn(x):
    return torch.linalg.matrix_norm(x, ord=1)


x = torch.tensor([[1.0, 3.0], [1.0, 0.8]], dtype=torch.bfloat16).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor(1.125, dtype=torch.bfloat16)
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0].item()
expected = 0.0  # in float64; eager gives 0
assert abs(got - expected) <= 1.52e-36, f"got {got}, expected {expected}"
