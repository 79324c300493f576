# i0 on eager (cpu, torch 2.13.0+cpu)
# result[0]: got inf, expected 5.13924e+37, allowed error 2.9e+33
# only when: float32, |x| > 88
import torch


def fn(x):
    return torch.i0(x)


x = torch.tensor([-90.0])
run = fn
result = run(x)
got = result[0].item()
expected = 5.139238345508664e+37  # in float64
assert abs(got - expected) <= 2.97e+33, f"got {got}, expected {expected}"
