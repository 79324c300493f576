# erf on eager (cpu, torch 2.13.0+cpu)
# result[0]: got -0, expected -1.01786e-16, allowed error 4e-18
# only when: bfloat16, |x| < 2.1e-6
import torch


def fn(x):
    return torch.erf(x)


x = torch.tensor([-9e-17], dtype=torch.bfloat16)
run = fn
result = run(x)
got = result[0].item()
expected = -1.0178614321011458e-16  # in float64
assert abs(got - expected) <= 4.04e-18, f"got {got}, expected {expected}"
