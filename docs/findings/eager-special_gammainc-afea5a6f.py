# special.gammainc on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected 1, allowed error 2.4e-06
# only when: float32 or bfloat16, |x| < 8.1e-39
import torch


def fn(x, y):
    return torch.special.gammainc(x, y)


x = torch.tensor([2.9e-39])
y = torch.tensor([1.0])
run = fn
result = run(x, y)
got = result[0].item()
expected = 1.0000000000000049  # in float64
assert abs(got - expected) <= 2.38e-06, f"got {got}, expected {expected}"
