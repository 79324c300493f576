# remainder on inductor (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected -8, allowed error 8.6e-06 (4 of 4 elements)
# only when: float32 or float64, |x| > 7.1e7, 4 or more elements
import torch


def fn(x, y):
    return torch.remainder(x, y)


x = torch.full((4,), -9e+30)
y = torch.full((4,), -20.0)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
got = result[0].item()
expected = -8.0  # in float64; eager gives -8
assert abs(got - expected) <= 8.67e-06, f"got {got}, expected {expected}"
