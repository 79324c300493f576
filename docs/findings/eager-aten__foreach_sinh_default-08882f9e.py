# aten._foreach_sinh.default on eager (cpu, torch 2.13.0+cpu)
# result[0][0, 1]: got inf, expected 2.24481e+38, allowed error 7.9e+33 (32 of 36 elements); it comes from
# aten::_foreach_sinh
# only when: float32, |x| > 87, x has 36 or more elements
import torch


def fn(x, y):
    return torch.ops.aten._foreach_sinh.default([x, y])


x = torch.full((6, 6), 89.0)
y = torch.ones((6, 6))
run = fn
result = run(x, y)
got = result[0][0, 1].item()
expected = 2.2448064095871728e+38  # in float64
assert abs(got - expected) <= 7.93e+33, f"got {got}, expected {expected}"
