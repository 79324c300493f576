# remainder on inductor (cpu, torch 2.13.0+cpu)
# result[0]: got nan, expected 1, allowed error 1.1e-06 (4 of 4 elements); it comes from aten::remainder
# only when: float32 or float64, y has an infinity, x has 4 or more elements
import torch


def fn(x, y):
    return torch.remainder(x, y)


x = torch.ones((4,))
y = torch.full((4,), float("inf"))
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
got = result[0].item()
expected = 1.0  # in float64; eager gives 1
assert abs(got - expected) <= 1.08e-06, f"got {got}, expected {expected}"
