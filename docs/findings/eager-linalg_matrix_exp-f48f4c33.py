# linalg.matrix_exp on eager (cpu, torch 2.13.0+cpu)
# result[0, 1]: got -inf, expected 3.19453, allowed error 0.037 (4 of 4 elements)
# only when: float16 or bfloat16, 4 or more elements
import torch


def fn(x):
    return torch.linalg.matrix_exp(x)


x = torch.ones((2, 2), dtype=torch.float16)
run = fn
result = run(x)
got = result[0, 1].item()
expected = 3.1945280494653243  # in float64
assert abs(got - expected) <= 0.0375, f"got {got}, expected {expected}"
