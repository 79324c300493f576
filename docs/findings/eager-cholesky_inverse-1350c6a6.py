# cholesky_inverse on eager (cpu, torch 2.13.0+cpu)
# the tangent of output 0[0, 1]: got 0.0499034, expected 0.040024 by finite differences and reverse mode,
# allowed error 0.00092
# only when: under torch.func.jvp, x.shape[0] and x.shape[1] are 2 or more
import torch
from typing import Any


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


def _on_a_triangle(function: 'Function', *args: torch.Tensor, **keywords: Any) -> Any:
    """The last argument is a Cholesky factor, whose other triangle must be zero."""
    factor = args[-1].clone()
    return function(*args[:-1], factor.triu_() if keywords.get("upper") else factor.tril_(), **keywords)


def fn(x):
    return (_on_a_triangle)(torch.cholesky_inverse, x)


x = torch.tensor([[5.3181014, -1.2361091], [-1.2361091, 3.3729715]])
fn = with_jvp(fn, (0,))
run = fn
result = run(x)
got = result[1][0][0, 1].item()
expected = 0.04002397077651487  # by finite differences and reverse mode
assert abs(got - expected) <= 0.000931, f"got {got}, expected {expected}"
