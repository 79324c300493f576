# ldexp on inductor (cpu, torch 2.13.0+cpu)
# the backward pass raises AssertionError: expected size 2==2, stride 2==1 at dim=0; expected size 2==2, stride
# 1==2 at dim=1, but the reference does not
# only when: float32 with int32, y is transposed, 4 or more elements
import torch


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.ones((2,)).requires_grad_()
y = torch.full((4,), 0, dtype=torch.int32).as_strided((2, 2), (1, 2)).detach()
y.copy_(torch.ones((2, 2), dtype=torch.int32))
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
cotangent = torch.tensor([[-0.125, 0.125], [0.125, 1.875]])
torch.autograd.backward([result], [cotangent])
