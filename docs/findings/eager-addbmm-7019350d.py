# addbmm on eager (cpu, torch 2.13.0+cpu)
# dtype of result[0]: got int64, expected int8
# only when: under vmap with in_dims=(None, 0, None), int8 or int32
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


def fn(x, batch1, batch2):
    return torch.addbmm(x, batch1, batch2)


x = torch.tensor([[1]], dtype=torch.int8)
batch1 = torch.tensor([[[1]]], dtype=torch.int8)
batch2 = torch.tensor([[[1]]], dtype=torch.int8)
fn = with_vmap(fn, (None, 0, None), (False, False, False))
run = fn
result = run(x, batch1, batch2)
got, expected = result[0].dtype, torch.int8
assert got == expected, f"got {got}, expected {expected}"
