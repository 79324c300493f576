# nn.functional.max_pool3d_with_indices on eager (cpu, torch 2.13.0+cpu)
# result[1][0, 0, 1, 0, 0]: got 0, expected 1 (2 of 4 elements)
# only when: uint8, x has a zero, x is channels-last, 4 or more elements
import torch


def fn(x):
    return torch.nn.functional.max_pool3d_with_indices(x, 1)


x = torch.full((4,), 0, dtype=torch.uint8).as_strided((1, 2, 2, 1, 1), (4, 1, 2, 2, 2)).detach()
x.copy_(torch.zeros((1, 2, 2, 1, 1), dtype=torch.uint8))
run = fn
result = run(x)
got = result[1][0, 0, 1, 0, 0].item()
expected = 1
assert got == expected, f"got {got}, expected {expected}"
