# nn.functional.l1_loss on inductor (cpu, torch 2.13.0+cpu)
# result[0]: got 4, expected 12, allowed error 2.4e-05
# only when: reduction='none', weight is given
import torch


def fn(x, y, weight):
    return torch.nn.functional.l1_loss(x, y, reduction='none', weight=weight)


x = torch.tensor([1.0])
y = torch.tensor([-3.0])
weight = torch.tensor([3.0])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y, weight)
got = result[0].item()
expected = 12.0  # in float64; eager gives 12
assert abs(got - expected) <= 2.38e-05, f"got {got}, expected {expected}"
