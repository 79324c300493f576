# optim.SGD on eager (cpu, torch 2.13.0+cpu)
# result[0][4]: got 1, expected 0.9, allowed error 0.0035 (16 of 16 elements)
# only when: float16 or bfloat16, lr=0.1, fused=True, 16 or more elements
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
    return (take_steps)(torch.optim.SGD, [[x, y]], lr=0.1, fused=True)


x = torch.ones((16,), dtype=torch.float16)
y = torch.ones((16,), dtype=torch.float16)
run = fn
result = run(x, y)
got = result[0][4].item()
expected = 0.9  # in float64
assert abs(got - expected) <= 0.00355, f"got {got}, expected {expected}"
