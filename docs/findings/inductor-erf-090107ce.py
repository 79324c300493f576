# erf on inductor (cpu, torch 2.13.0+cpu)
# result[2]: got 0, expected 4.51352e-09, allowed error 8.8e-15 (4 of 4 elements)
# only when: float32, |x| < 0.026, x has 4 or more elements
import torch


def fn(x):
    return torch.erf(x)


x = torch.full((4,), 4e-09)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[2].item()
expected = 4.513516540731081e-09  # in float64; eager gives 4.51352e-09
assert abs(got - expected) <= 8.89e-15, f"got {got}, expected {expected}"
