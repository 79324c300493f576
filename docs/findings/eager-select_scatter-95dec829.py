# select_scatter on eager (cpu, torch 2.13.0+cpu)
# the gradient of src: got 2.075, expected 1.0375, allowed error 3.3e-06
# only when: under vmap with in_dims=(0, 0), x.shape[0] is 2 or more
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


def fn(x, src):
    return torch.select_scatter(x, src, -1, 0)


x = torch.ones((2,))
src = torch.tensor(1.0).requires_grad_()
fn = with_vmap(fn, (0, 0), (True, True))
run = fn
result = run(x, src)
cotangent = torch.tensor([[1.1, -0.15], [1.6, 0.6], [-1.15, -1.15]])
torch.autograd.backward([result[0]], [cotangent])
got = src.grad.item()
expected = 1.0375000536441803  # in float64; eager gives 1.0375
assert abs(got - expected) <= 3.33e-06, f"got {got}, expected {expected}"
