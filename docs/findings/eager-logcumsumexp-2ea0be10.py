# logcumsumexp on eager (cpu, torch 2.13.0+cpu)
# the tangent of output 0[0]: got -1.57107, expected -3.25 by finite differences and reverse mode, allowed error
# 0.056
# only when: under torch.func.jvp twice, x < -16
import torch


def tensors_of(value):
    if isinstance(value, dict | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def direction(tensor):
    """A tangent in steps of a quarter, which every dtype holds exactly."""
    steps = torch.arange(tensor.numel(), device=tensor.device)
    return (((steps * steps + steps * 7) % 13 - 6.5) / 2).to(tensor.dtype).reshape(tensor.shape)


def with_jvp(function, axes):
    """Returns the floating-point results, and their tangents."""

    def call(*tensors):

        def of_primals(*primals):
            rest = iter(primals)
            result = function(*[x if axes[n] is None else next(rest) for n, x in enumerate(tensors)])
            return [y for y in tensors_of(result) if y.is_floating_point()]
        primals = tuple([x for n, x in enumerate(tensors) if axes[n] is not None])
        return torch.func.jvp(of_primals, primals, tuple([direction(x) for x in primals]))
    return call


def fn(x):
    return torch.logcumsumexp(x, -1)


x = torch.tensor([-20.0, 10.0])
fn = with_jvp(fn, (0,))
fn = with_jvp(fn, (0,))
run = fn
result = run(x)
got = result[1][0][0].item()
expected = -3.249999998899966  # by finite differences and reverse mode
assert abs(got - expected) <= 0.0568, f"got {got}, expected {expected}"
