# nn.functional.affine_grid on inductor (cpu, torch 2.13.0+cpu)
# raises RuntimeError: The tensor has a non-zero number of elements, but its data is not allocated yet., but the
# reference does not
# always: no simpler call that was tried passes
import torch


def fn(x):
    return torch.nn.functional.affine_grid(x, [1, 1, 1, 1])


x = torch.ones((1, 2, 3)).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor([[[[0.125, 1.125]]]])
torch.autograd.backward([result], [cotangent])
