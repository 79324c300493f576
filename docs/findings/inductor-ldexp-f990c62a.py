# ldexp on inductor (cpu, torch 2.13.0+cpu)
# a kernel is handed a tensor without memory, which would crash the process
# only when: under torch.func.jvp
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


def fn(x, y):
    return torch.ldexp(x, y)


x = torch.tensor([1.0])
y = torch.tensor([1], dtype=torch.int32)
fn = with_jvp(fn, (0, None))
run = torch.compile(fn, fullgraph=True, dynamic=False, options={'fallback_random': True})
result = run(x, y)
