# aten._stack.default on eager (cpu, torch 2.13.0+cpu)
# result[0, 0, 0, 1]: got -2, expected 1, allowed error 1.6e-06 (2 of 4 elements); it comes from aten::_stack
# only when: float32 or float64, x is transposed, x.shape[1] and x.shape[2] are 2 or more
import torch


def fn(x):
    return torch.ops.aten._stack.default([x])


x = torch.full((4,), 0, dtype=torch.float32).as_strided((1, 2, 2), (4, 1, 2)).detach()
x.copy_(torch.tensor([[[1.0, 1.0], [-2.0, 1.0]]]))
run = fn
result = run(x)
got = result[0, 0, 0, 1].item()
expected = 1.0  # in float64
assert abs(got - expected) <= 1.64e-06, f"got {got}, expected {expected}"
