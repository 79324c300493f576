# linalg.matrix_exp on inductor (cpu, torch 2.13.0+cpu)
# the backward pass raises RuntimeError: view size is not compatible with input tensor's size and stride (at
# least one dimension spans across two contiguous subspaces). Use .reshape(...) instead., but the reference does
# not
# only when: x.shape[0] and x.shape[1] are 2 or more
import torch


def fn(x):
    return torch.linalg.matrix_exp(x)


x = torch.ones((2, 2, 1, 1)).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor([[[[2.85]], [[0.6]]], [[[3.35]], [[0.6]]]])
torch.autograd.backward([result], [cotangent])
