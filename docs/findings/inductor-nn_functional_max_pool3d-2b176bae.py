# nn.functional.max_pool3d on inductor (cpu, torch 2.13.0+cpu)
# the gradient of x at [0, 0, 0, 1, 0]: got 0, expected -0.125, allowed error 6e-07; it comes from
# aten::max_pool3d_with_indices
# only when: with particular values
import torch


def fn(x):
    return torch.nn.functional.max_pool3d(x, 3, padding=1)


x = torch.tensor([[[[[1.0], [2.0]]]]]).requires_grad_()
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x)
cotangent = torch.tensor([[[[[-0.125]]]]])
torch.autograd.backward([result], [cotangent])
got = x.grad[0, 0, 0, 1, 0].item()
expected = -0.125  # in float64; eager gives -0.125
assert abs(got - expected) <= 6.08e-07, f"got {got}, expected {expected}"
