# nn.functional.max_pool3d_with_indices on inductor (cpu, torch 2.13.0+cpu)
# result[1][0, 0, 0, 0, 0]: got 6, expected 5
# only when: with particular values, x is transposed, x has 8 or more elements
import torch


def fn(x):
    return torch.nn.functional.max_pool3d_with_indices(x, 4, padding=1)


x = torch.full((8,), 0, dtype=torch.float32).as_strided((1, 1, 2, 2, 2), (8, 8, 4, 1, 2)).detach()
x.copy_(torch.tensor([[[[[1.0, 1.0], [1.0, 1.0]], [[1.0, 20.0], [1.0, 1.0]]]]]))
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
got = result[1][0, 0, 0, 0, 0].item()
expected = 5  # eager gives 5
assert got == expected, f"got {got}, expected {expected}"
