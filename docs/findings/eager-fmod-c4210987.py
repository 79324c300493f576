# fmod on eager (cpu, torch 2.13.0+cpu)
# result[0]: got nan, expected 2.14766e-21, allowed error 2.3e-27 (16 of 16 elements)
# only when: float32, |x| > 1.7e18, |y| < 2.1e-19, 16 or more elements
import torch


def fn(x, y):
    return torch.fmod(x, y)


x = torch.full((16,), 7e+19)
y = torch.full((16,), -5e-21)
run = fn
result = run(x, y)
got = result[0].item()
expected = 2.147658138220296e-21  # in float64
assert abs(got - expected) <= 2.33e-27, f"got {got}, expected {expected}"
