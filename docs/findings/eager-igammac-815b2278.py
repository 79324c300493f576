# igammac on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 4.77959e-09, expected 1.3163e-09, allowed error 4e-15
# only when: float32 or bfloat16, |x| < 0.0052
import torch


def fn(x, y):
    return torch.igammac(x, y)


x = torch.tensor([6e-09])
y = torch.tensor([1.0])
run = fn
result = run(x, y)
got = result[0].item()
expected = 1.3163036259396482e-09  # in float64
assert abs(got - expected) <= 4.07e-15, f"got {got}, expected {expected}"
