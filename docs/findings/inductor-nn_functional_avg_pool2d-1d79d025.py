# nn.functional.avg_pool2d on inductor (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0, 2]: got 0.125, expected 0.1875, allowed error 3.2e-07
# only when: padding=(0, 1), ceil_mode=True
import torch


def fn(x):
    return torch.nn.functional.avg_pool2d(x, (1, 3), padding=(0, 1), ceil_mode=True)


x = torch.ones((1, 1, 3)).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor([[[-0.125, 0.375]]])
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0, 2].item()
expected = 0.1875  # in float64; eager gives 0.1875
assert abs(got - expected) <= 3.19e-07, f"got {got}, expected {expected}"
