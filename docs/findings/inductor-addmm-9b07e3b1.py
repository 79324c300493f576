# addmm on inductor (cpu, torch 2.13.0+cpu)
# result[0, 0]: got nan, expected 1, allowed error 1.9e-06
# only when: x has an infinity, beta=0.0
import torch


def fn(x, y, z):
    return torch.addmm(x, y, z, beta=0.0)


x = torch.tensor([[float("-inf")]])
y = torch.tensor([[1.0]])
z = torch.tensor([[1.0]])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y, z)
got = result[0, 0].item()
expected = 1.0  # in float64; eager gives 1
assert abs(got - expected) <= 1.88e-06, f"got {got}, expected {expected}"
