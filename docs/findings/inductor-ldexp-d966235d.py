# ldexp on inductor (cpu, torch 2.13.0+cpu)
# result[0]: got 0, expected inf (4 of 4 elements); it comes from aten::ldexp
# only when: float32 with int32, |y| > 2.1e9, x has 4 or more elements
import torch


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.ones((4,))
y = torch.full((4,), 2147483647, dtype=torch.int32)
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
got = result[0].item()
expected = float("inf")  # eager gives inf
assert got == expected, f"got {got}, expected {expected}"
