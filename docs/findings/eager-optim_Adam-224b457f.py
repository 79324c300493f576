# optim.Adam on eager (cpu, torch 2.13.0+cpu)
# result[0][1]: got 1, expected 0.9, allowed error 1.6e-06
# only when: x has a step, fused=True
import torch
from collections.abc import Callable
from typing import Any


def take_steps(kind: Callable[..., Any], histories: list[list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """Each history is a parameter, then its gradient at each step. One that ends early has no gradient from then on."""
    parameters = [torch.nn.Parameter(history[0]) for history in histories]
    optimizer = kind(parameters, **options)
    for step in range(1, max(map(len, histories))):
        for parameter, history in zip(parameters, histories, strict=True):
            parameter.grad = history[step].clone() if step < len(history) else None
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def fn(x, y):
    return (take_steps)(torch.optim.Adam, [[x, y]], lr=0.1, fused=True)


x = torch.full((19,), float("nan"), dtype=torch.float32).as_strided((2,), (2,)).detach()
x.copy_(torch.ones((2,)))
y = torch.ones((2,))
run = fn
result = run(x, y)
got = result[0][1].item()
expected = 0.900000001  # in float64
assert abs(got - expected) <= 1.62e-06, f"got {got}, expected {expected}"
