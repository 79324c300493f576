# nn.functional.avg_pool3d on eager (cpu, torch 2.13.0+cpu)
# result[1, 0, 0, 0, 0]: got 0.819715, expected 1, allowed error 1.6e-06
# only when: with out=, out has a step
import torch


def fn(x, out):
    return torch.nn.functional.avg_pool3d(x, 1, out=out)


x = torch.ones((2, 1, 1, 1, 1))
out = torch.full((19,), float("nan"), dtype=torch.float32).as_strided((2, 1, 1, 1, 1), (2, 2, 2, 2, 2)).detach()
out.copy_(torch.tensor([[[[[4.797963]]]], [[[[0.81971467]]]]]))
run = fn
result = run(x, out)
got = result[1, 0, 0, 0, 0].item()
expected = 1.0  # in float64
assert abs(got - expected) <= 1.57e-06, f"got {got}, expected {expected}"
