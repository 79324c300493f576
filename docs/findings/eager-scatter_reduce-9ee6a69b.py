# scatter_reduce on eager (cpu, torch 2.13.0+cpu)
# the tangent of output 0[0]: got 0, expected -6.5 by finite differences and reverse mode, allowed error 0.13
# only when: with dual tensors, reduce is 'prod'
import torch


def tensors_of(value):
    if isinstance(value, dict | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def direction(tensor):
    """A tangent in steps of a quarter, which every dtype holds exactly."""
    steps = torch.arange(tensor.numel(), device=tensor.device)
    return (((steps * steps + steps * 7) % 13 - 6.5) / 2).to(tensor.dtype).reshape(tensor.shape)


def with_duals(function, axes):
    """Returns the floating-point results, and their tangents."""

    def call(*tensors):
        forward_ad = torch.autograd.forward_ad
        with forward_ad.dual_level():
            duals = [x if axes[n] is None else forward_ad.make_dual(x, direction(x)) for n, x in enumerate(tensors)]
            pairs = [forward_ad.unpack_dual(y) for y in tensors_of(function(*duals)) if y.is_floating_point()]
            return ([y.clone() for y, _ in pairs], [torch.zeros_like(y) if t is None else t.clone() for y, t in pairs])
    return call


def fn(x, index, src):
    return torch.scatter_reduce(x, -1, index, src, 'prod')


x = torch.tensor([1.0])
index = torch.tensor([0])
src = torch.tensor([1.0])
run = fn
run = with_duals(run, (0, None, 0))
result = run(x, index, src)
got = result[1][0][0].item()
expected = -6.499999999964867  # by finite differences and reverse mode
assert abs(got - expected) <= 0.131, f"got {got}, expected {expected}"
