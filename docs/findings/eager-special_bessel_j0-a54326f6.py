# special.bessel_j0 on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 0.1506452, expected 0.15064526 from NumPy, allowed error 3e-10; only as precise as float32
# only when: float64, at values such as x = 6
import torch


def fn(x):
    return torch.special.bessel_j0(x)


x = torch.tensor([6.0], dtype=torch.float64)
run = fn
result = run(x)
got = result[0].item()
expected = 0.15064525725099695  # from NumPy
assert abs(got - expected) <= 3.04e-10, f"got {got}, expected {expected}"
