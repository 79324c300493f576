# nn.functional.instance_norm on eager (cuda, torch 2.11.0+cu130)
# the backward pass raises RuntimeError: tensor does not have a device, but the reference does not
# only when: bias is given
import torch


def fn(x, bias):
    return torch.nn.functional.instance_norm(x, bias=bias)


x = torch.ones((1, 1, 2)).to('cuda')
bias = torch.tensor([1.0]).to('cuda').requires_grad_()
run = fn
result = run(x, bias)
cotangent = torch.tensor([[[0.875, 0.625]]]).to('cuda')
torch.autograd.backward([result], [cotangent])
