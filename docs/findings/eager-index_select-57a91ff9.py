# index_select on eager (cpu, torch 2.13.0+cpu)
# shape of result[0]: got (3, 2), expected (3, 1)
# only when: under vmap with in_dims=(1, None), index is 0-d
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


def fn(x, index):
    return torch.index_select(x, -1, index)


x = torch.ones((2,))
index = torch.tensor(1)
fn = with_vmap(fn, (1, None), (True, False))
run = fn
result = run(x, index)
got, expected = tuple(result[0].shape), (3, 1)
assert got == expected, f"got {got}, expected {expected}"
