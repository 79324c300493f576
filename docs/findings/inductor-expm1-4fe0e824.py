# expm1 on inductor (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected 5e-09, allowed error 1.1e-14 (4 of 4 elements)
# only when: float32, |x| < 0.0016, x has 4 or more elements
import torch


def fn(x):
    return torch.expm1(x)


x = torch.full((4,), 5e-09)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[0].item()
expected = 4.999999982112645e-09  # in float64; eager gives 5e-09
assert abs(got - expected) <= 1.11e-14, f"got {got}, expected {expected}"
