# special.bessel_j1 on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 0.32846546, expected 0.328465 from NumPy, allowed error 6.6e-10
# only when: float64, at values such as x = -5.008
import torch


def fn(x):
    return torch.special.bessel_j1(x)


x = torch.tensor([-5.008], dtype=torch.float64)
run = fn
result = run(x)
got = result[0].item()
expected = 0.32846500114757277  # from NumPy
assert abs(got - expected) <= 6.64e-10, f"got {got}, expected {expected}"
