# special.bessel_y1 on eager (cpu, torch 2.13.0+cpu)
# result[0]: got -inf, expected -2.19524e+38, allowed error 6.9e+32; it comes from aten::special_bessel_y1
# only when: float32, |x| < 3e-39
import torch


def fn(x):
    return torch.special.bessel_y1(x)


x = torch.tensor([2.9e-39])
run = fn
result = run(x)
got = result[0].item()
expected = -2.1952407581765138e+38  # in float64
assert abs(got - expected) <= 6.94e+32, f"got {got}, expected {expected}"
