# special.shifted_chebyshev_polynomial_w on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 1, expected 13, allowed error 0.0014
# only when: float32, with particular values
import torch


def fn(x, y):
    return torch.special.shifted_chebyshev_polynomial_w(x, y)


x = torch.tensor([0.99999994])
y = torch.tensor([6.0])
run = fn
result = run(x, y)
got = result[0].item()
expected = 12.999978303919649  # in float64
assert abs(got - expected) <= 0.00145, f"got {got}, expected {expected}"
