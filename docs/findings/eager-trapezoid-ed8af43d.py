# trapezoid on eager (cpu, torch 2.13.0+cpu)
# result: got 128, expected 0 from NumPy, allowed error 0.00016
# only when: int8, |x| > 63
import torch


def fn(x):
    return torch.trapezoid(x)


x = torch.tensor([119], dtype=torch.int8)
run = fn
result = run(x)
got = torch.as_tensor(result).item()
expected = 0.0  # from NumPy
assert abs(got - expected) <= 0.000165, f"got {got}, expected {expected}"
