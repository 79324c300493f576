# acosh on inductor (cpu, torch 2.13.0+cpu)
# result[3]: got inf, expected 45.1354, allowed error 0.0001 (4 of 4 elements)
# only when: float32, |x| > 1.8e19, 4 or more elements
import torch


def fn(x):
    return torch.acosh(x)


x = torch.full((4,), 2e+19)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[3].item()
expected = 45.135411126057406  # in float64; eager gives 45.1354
assert abs(got - expected) <= 0.000103, f"got {got}, expected {expected}"
