# median on eager (cpu, torch 2.13.0+cpu)
# result[0]: got nan, expected 1, allowed error 1.1e-06
# only when: x is expanded, dim=-1
import torch


def fn(x):
    return torch.median(x, dim=-1)


x = torch.tensor([1.0, float("nan")]).as_strided((2,), (0,)).detach()
run = fn
result = run(x)
got = torch.as_tensor(result[0]).item()
expected = 1.0  # in float64
assert abs(got - expected) <= 1.08e-06, f"got {got}, expected {expected}"
