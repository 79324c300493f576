# special.airy_ai on eager (cpu, torch 2.13.0+cpu)
# result[0]: got -0.112325, expected -0.112325 from NumPy, allowed error 2.2e-10; only as precise as float32
# only when: float64, x is negative
import torch


def fn(x):
    return torch.special.airy_ai(x)


x = torch.tensor([-2.5], dtype=torch.float64)
run = fn
result = run(x)
got = result[0].item()
expected = -0.11232506769296623  # from NumPy
assert abs(got - expected) <= 2.27e-10, f"got {got}, expected {expected}"
