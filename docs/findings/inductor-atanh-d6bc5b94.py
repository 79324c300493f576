# atanh on inductor (cpu, torch 2.13.0+cpu)
# result[2]: got 0, expected 1e-08, allowed error 2.2e-14 (4 of 4 elements)
# only when: float32, |x| < 0.003, x has 4 or more elements
import torch


def fn(x):
    return torch.atanh(x)


x = torch.full((4,), 1e-08)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[2].item()
expected = 9.99999993922529e-09  # in float64; eager gives 1e-08
assert abs(got - expected) <= 2.21e-14, f"got {got}, expected {expected}"
