# ldexp on inductor (cpu, torch 2.13.0+cpu)
# dtype of result: got bfloat16, expected float32
# only when: bfloat16 with float32
import torch


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.tensor([1.0], dtype=torch.bfloat16)
y = torch.tensor([1.0])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
got, expected = result.dtype, torch.float32
assert got == expected, f"got {got}, expected {expected}"
