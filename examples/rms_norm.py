"""A fused RMS norm with a hand-written backward pass.

`rms_norm` is right. `rms_norm_wrong` reads the incoming gradient as if it were contiguous, as a Triton kernel does
when its launcher forgets `.contiguous()`. Training then goes wrong only where the next layer transposes or slices.
"""

import math

import torch
import torch.nn.functional as F

ROWS = 64
"""Rows in one block, which is one program of the launch grid."""


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, width, eps, load):
        rows = x.contiguous().view(-1, width)
        y = torch.empty_like(rows)
        rstd = rows.new_empty(len(rows), 1, dtype=torch.float32)
        w = 1.0 if weight is None else weight.flatten().float()
        for start in range(0, len(rows), ROWS):
            block = slice(start, start + ROWS)
            values = rows[block].float()
            rstd[block] = torch.rsqrt((values * values).sum(1, keepdim=True) / width + eps)
            y[block] = values * rstd[block] * w
        ctx.save_for_backward(rows, weight, rstd)
        ctx.load = load
        return y.view(x.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        rows, weight, rstd = ctx.saved_tensors
        dy = ctx.load(grad, rows.shape)
        dx = torch.empty_like(rows)
        dw = rstd.new_zeros(rows.size(1))
        w = 1.0 if weight is None else weight.flatten().float()
        for start in range(0, len(rows), ROWS):
            block = slice(start, start + ROWS)
            normed, incoming = rows[block].float() * rstd[block], dy[block].float()
            scaled = incoming * w
            dx[block] = (scaled - normed * (scaled * normed).mean(1, keepdim=True)) * rstd[block]
            dw += (incoming * normed).sum(0)
        return dx.view(grad.shape), None if weight is None else dw.to(weight.dtype).view(weight.shape), None, None, None


def load_contiguous(grad, shape):
    return grad.contiguous().view(shape)


def load_from_pointer(grad, shape):
    return grad.as_strided(shape, (shape[1], 1))  # The fault: `pointer + row * width + column`, whatever the strides.


def launch(x, normalized_shape, weight, eps, load):
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise NotImplementedError(f"no kernel for {x.dtype}")
    shape = tuple(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        raise ValueError(f"the input must end in {shape}, and the weight must have that shape")
    if x.numel() == 0:
        raise NotImplementedError("an empty grid cannot be launched")
    return RMSNorm.apply(x, weight, math.prod(shape), torch.finfo(torch.float32).eps if eps is None else eps, load)


def rms_norm(x, normalized_shape, weight=None, eps=None):
    return launch(x, normalized_shape, weight, eps, load_contiguous)


def rms_norm_wrong(x, normalized_shape, weight=None, eps=None):
    return launch(x, normalized_shape, weight, eps, load_from_pointer)


def usual_test(kernel):
    """What most kernels ship with. Both versions pass it."""
    torch.manual_seed(0)
    x, weight = torch.randn(4, 25, 256, requires_grad=True), torch.randn(256, requires_grad=True)
    got, expected = kernel(x, (256,), weight, 1e-6), F.rms_norm(x, (256,), weight, 1e-6)
    grad = torch.randn_like(got)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), grad) for y in (got, expected)))


if __name__ == "__main__":
    import opparity

    for kernel in (rms_norm, rms_norm_wrong):
        usual_test(kernel)
        print(f"{kernel.__name__} passes assert_close on randn inputs. opparity says:")
        print(opparity.check_op(F.rms_norm, kernel), end="\n\n")
