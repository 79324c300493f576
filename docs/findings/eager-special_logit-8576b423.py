# special.logit on eager (cpu, torch 2.13.0+cpu)
# result[0]: got inf, expected 13.8155, allowed error 0.47
# only when: bfloat16, with particular values, eps=1e-06
import torch


def fn(x):
    return torch.special.logit(x, eps=1e-06)


x = torch.tensor([1.3], dtype=torch.bfloat16)
run = fn
result = run(x)
got = result[0].item()
expected = 13.815509557935018  # in float64
assert abs(got - expected) <= 0.472, f"got {got}, expected {expected}"
