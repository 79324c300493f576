# nn.functional.multilabel_margin_loss on inductor (cpu, torch 2.13.0+cpu)
# result: got 1, expected 0, allowed error 7.5e-07
# only when: y holds -1
import torch


def fn(x, y):
    return torch.nn.functional.multilabel_margin_loss(x, y)


x = torch.tensor([[1.0]])
y = torch.tensor([[-1]])
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
got = torch.as_tensor(result).item()
expected = 0.0  # in float64; eager gives 0
assert abs(got - expected) <= 7.54e-07, f"got {got}, expected {expected}"
