"""A few steps of an optimiser on given parameters and gradients."""

from collections.abc import Callable
from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Arguments, Draw, call
from opparity._catalog.keywords import optional
from opparity._catalog.op import FLOATS, declare

_PARAMETER = Domain(written=True, mild=True, grad=False)
_GRADIENT = Domain(grad=False, finite=True)
_BETAS = ((0.9, 0.999), (0.5, 0.75), (0.0, 0.9))
_EPS = (1e-8, 0.1)
_FLAG = (False, True)


def take_steps(kind: Callable[..., Any], histories: list[list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """Each history is a parameter, then its gradient at each step. One that ends early has no gradient from then on."""
    parameters = [torch.nn.Parameter(history[0]) for history in histories]
    optimizer = kind(parameters, **options)
    for step in range(1, max(map(len, histories))):
        for parameter, history in zip(parameters, histories, strict=True):
            parameter.grad = history[step].clone() if step < len(history) else None
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def _optimizer(names: str, fused: bool = False, **keywords: tuple[Any, ...]) -> None:
    def generate(d: Draw) -> Arguments:
        # Only later steps use the state, and only a large rate lifts an update clear of the parameter's rounding.
        steps, rate = d.pick(1, 3, 2, 7), d.pick(0.1, 0.5, 0.01) if d.chance(0.8) else d.maybe(0.1)
        shapes = [d.shape((1, 2, 4, 0)) for _ in range(d.pick(1, 2))]
        counts = (steps, d.pick(steps, steps - 1))
        histories = [
            [d.tensor(shape, _PARAMETER), *(d.tensor(shape, _GRADIENT) for _ in range(count))]
            for shape, count in zip(shapes, counts, strict=False)
        ]
        options = optional(d, keywords)
        if options.get("nesterov"):
            options |= {"momentum": options["momentum"] or 0.9, "dampening": d.maybe(0)}
        options[d.pick("foreach", *["fused"] * fused)] = d.maybe(False, True)
        return call(histories, lr=rate, **options, weight_decay=d.maybe(0, 0.1, 0.5), maximize=d.maybe(*_FLAG))

    declare([f"optim.{name}" for name in names.split()], generate, dtypes=FLOATS, defined_part=take_steps)


_optimizer("SGD", fused=True, momentum=(0, 0.9, 0.5), dampening=(0, 0.25), nesterov=_FLAG)
_optimizer("Adam AdamW", fused=True, betas=_BETAS, eps=_EPS, amsgrad=_FLAG)
_optimizer("Adagrad", fused=True, lr_decay=(0, 0.5), initial_accumulator_value=(0, 0.5), eps=(1e-10, 0.1))
_optimizer("RMSprop", alpha=(0.99, 0.5), eps=_EPS, momentum=(0, 0.9), centered=_FLAG)
_optimizer("Adadelta", rho=(0.9, 0.5), eps=(1e-6, 0.1))
_optimizer("Adamax", betas=_BETAS, eps=_EPS)
_optimizer("NAdam RAdam", betas=_BETAS, eps=_EPS, decoupled_weight_decay=_FLAG)
