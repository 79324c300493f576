# nn.functional.batch_norm on eager (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0]: got 275.436, expected 0.874996, allowed error 2e-06 (2 of 2 elements)
# only when: float32 or float64, z has a step
import torch


def fn(x, y, z):
    return torch.nn.functional.batch_norm(x, y, z)


x = torch.ones((1, 2)).requires_grad_()
y = torch.ones((2,))
z = torch.full((19,), float("nan"), dtype=torch.float32).as_strided((2,), (2,)).detach()
z.copy_(torch.ones((2,)))
run = fn
result = run(x, y, z)
cotangent = torch.full((1, 2), 0.875)
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0].item()
expected = 0.8749956250328123  # in float64
assert abs(got - expected) <= 2.03e-06, f"got {got}, expected {expected}"
