# nn.functional.adaptive_avg_pool3d on eager (cpu, torch 2.13.0+cpu)
# result[0, 0, 0, 0, 0]: got -inf, expected -6599.3, allowed error 34 (2 of 2 elements)
# only when: float16, |x| > 29000, 10 or more elements
import torch


def fn(x):
    return torch.nn.functional.adaptive_avg_pool3d(x, (1, 1, 2))


x = torch.tensor([[[[[1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [-30000.0], [1.0], [-6000.0], [-30000.0]]]]], dtype=torch.float16)
run = fn
result = run(x)
got = result[0, 0, 0, 0, 0].item()
expected = -6599.3  # in float64
assert abs(got - expected) <= 34.6, f"got {got}, expected {expected}"
