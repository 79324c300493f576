# normal on inductor (cpu, torch 2.13.0+cpu)
# raises AssertionError: expected size 2==2, stride 2==1 at dim=1; expected size 2==2, stride 1==2 at dim=3, but
# the reference does not
# only when: x is channels-last, x has 4 or more elements
import torch


def fn(x):
    return torch.normal(0.0, x)


x = torch.full((4,), 0, dtype=torch.float32).as_strided((1, 2, 1, 2), (4, 1, 4, 2)).detach()
x.copy_(torch.ones((1, 2, 1, 2)))
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
torch.manual_seed(351429321)
result = run(x)
