# special.chebyshev_polynomial_w on eager (cpu, torch 2.13.0+cpu)
# result[0]: got -1.7198e+30, expected 1.97626e-323, allowed error 1.5e-36; it comes from
# aten::special_chebyshev_polynomial_w
# only when: float32, x has a NaN
import torch


def fn(x, y):
    return torch.special.chebyshev_polynomial_w(x, y)


x = torch.tensor([float("nan")])
y = torch.tensor([4.0])
run = fn
result = run(x, y)
got = result[0].item()
expected = 2e-323  # in float64
assert abs(got - expected) <= 1.52e-36, f"got {got}, expected {expected}"
