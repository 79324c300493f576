# nn.functional.conv2d on eager (cpu, torch 2.13.0+cpu)
# the gradient of y at [1, 0, 0, 0]: got -9.625, expected -16.75, allowed error 0.62 (4 of 8 elements); it comes
# from aten::convolution_backward
# only when: bfloat16, x is channels-last, dilation=2, x has 464 or more elements
import torch


def fn(x, y, bias):
    return torch.nn.functional.conv2d(x, y, bias=bias, groups=2, dilation=2)


x = torch.full((464,), 0, dtype=torch.bfloat16).as_strided((1, 8, 2, 29), (464, 1, 232, 8)).detach()
x.copy_(torch.ones((1, 8, 2, 29), dtype=torch.bfloat16))
y = torch.ones((2, 4, 1, 1), dtype=torch.bfloat16).requires_grad_()
bias = torch.ones((2,), dtype=torch.bfloat16)
run = fn
result = run(x, y, bias)
cotangent = torch.tensor([[[[-1.375, 0.625, -0.375, 0.875, 0.375, -0.125, -0.125, 0.375, 0.875, -0.125, 0.125, 0.625, -0.125, -0.125, 0.875, 0.625, 1.875, -0.875, -0.375, -0.125, -0.875, -0.875, 0.125, 0.375, -0.875, -0.125, 2.12, -0.125, 0.125], [1.375, -0.125, -0.125, -1.375, -0.125, 0.125, -0.375, 0.125, 0.375, -0.125, 0.125, -1.125, 1.375, 0.125, -0.375, -1.625, -0.625, 0.625, -0.875, -0.625, 1.375, -0.125, -1.875, -1.125, -1.625, -0.875, -0.375, 0.875, -2.38]], [[-0.125, 0.625, -0.875, -0.375, -1.125, -0.375, -2.12, 1.125, -2.38, -0.125, 0.125, 0.875, -1.375, -0.125, -1.125, -0.375, -0.125, 0.125, 0.375, -0.125, 1.625, 0.125, -0.625, -0.125, -0.125, -1.625, -0.625, -1.625, 0.875], [0.125, -1.375, -1.125, -0.625, 1.125, 1.625, -0.375, 0.375, 2.62, 0.625, 1.375, -2.12, -0.875, -1.125, -0.375, -1.375, -0.375, -0.625, -0.875, -0.375, 0.625, -1.625, -1.125, -1.625, 0.125, 0.625, 0.375, -0.125, -0.625]]]], dtype=torch.bfloat16)
torch.autograd.backward([result], [cotangent])
got = y.grad[1, 0, 0, 0].item()
expected = -16.75  # in float64
assert abs(got - expected) <= 0.623, f"got {got}, expected {expected}"
