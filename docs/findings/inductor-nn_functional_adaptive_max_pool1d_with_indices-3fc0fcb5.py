# nn.functional.adaptive_max_pool1d_with_indices on inductor (cpu, torch 2.13.0+cpu)
# result[1][1, 0, 1]: got 0, expected 1
# only when: x has a NaN, x has 4 or more elements
import torch


def fn(x):
    return torch.nn.functional.adaptive_max_pool1d_with_indices(x, (3,))


x = torch.tensor([[[float("inf"), 1.0]], [[1.0, float("nan")]]])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[1][1, 0, 1].item()
expected = 1  # eager gives 1
assert got == expected, f"got {got}, expected {expected}"
