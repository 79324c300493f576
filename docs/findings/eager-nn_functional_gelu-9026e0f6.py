# nn.functional.gelu on eager (cpu, torch 2.13.0+cpu)
# result[0]: got nan, expected inf (2 of 2 elements)
# only when: float32 or bfloat16, x has an infinity
import torch


def fn(x):
    return torch.nn.functional.gelu(x)


x = torch.full((2,), float("inf"))
run = fn
result = run(x)
got = result[0].item()
expected = float("inf")
assert got == expected, f"got {got}, expected {expected}"
