# nn.functional.embedding on eager (cpu, torch 2.13.0+cpu)
# the gradient of weight at [0, 0]: got -0.4375, expected 0, allowed error 1.5e-36
# only when: under vmap with in_dims=(0, 0), padding_idx=0
import torch


def tensors_of(value):
    if isinstance(value, dict | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def batch_of(tensors, axes, scaled):
    """Three samples of each tensor along a new axis, and those axes."""
    batch, dims = (list(tensors), list(axes))
    for n, x in enumerate(tensors):
        if (axis := axes[n]) is not None:
            dims[n] = dim = axis % (x.ndim + 1)
            batch[n] = torch.stack([x, x * 0.5, x * 0.75] if scaled[n] else [x, x, x], dim)
    return (batch, dims)


def with_vmap(function, axes, scaled):

    def call(*tensors):
        batch, dims = batch_of(tensors, axes, scaled)
        return torch.vmap(lambda *sample: tensors_of(function(*sample)), tuple(dims))(*batch)
    return call


def fn(x, weight):
    return torch.nn.functional.embedding(x, weight, padding_idx=0)


x = torch.tensor([0])
weight = torch.tensor([[1.0]]).requires_grad_()
fn = with_vmap(fn, (0, 0), (False, True))
run = fn
result = run(x, weight)
cotangent = torch.tensor([[[-0.15]], [[-0.65]], [[-0.15]]])
torch.autograd.backward([result[0]], [cotangent])
got = weight.grad[0, 0].item()
expected = 0.0  # in float64; eager gives 0
assert abs(got - expected) <= 1.52e-36, f"got {got}, expected {expected}"
