# ldexp on eager (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected inf
# only when: float32 with int64, |y| > 2.1e9
import torch


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.tensor([1.0])
y = torch.tensor([7748606485])
run = fn
result = run(x, y)
got = result[0].item()
expected = float("inf")
assert got == expected, f"got {got}, expected {expected}"
