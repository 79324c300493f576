"""Fused optimiser steps, loss scaling, the statistics of batch norm, and CTC loss."""

from typing import Any

import torch

from opparity._cases.case import Domain
from opparity._cases.draw import Draw, between
from opparity._catalog.written import WIDE, Function, by_schema

# The fused kernels walk all their tensors by one offset.
_STATE = Domain(mild=True, grad=False, contiguous=True)
_SQUARES = between(0, 8, strict=True, mild=True, grad=False, contiguous=True)
_LISTS = dict.fromkeys(("self", "grads", "exp_avgs", "momentum_buffer_list"), _STATE) | dict.fromkeys(
    ("exp_avg_sqs", "max_exp_avg_sqs", "state_sums"), _SQUARES
)
_SINGLE = (torch.float32,)


def _step(d: Draw) -> dict[str, Any]:
    shapes = [d.shape((1, 2, 4, 0), least=1, most=4200) for _ in range(d.pick(1, 2))]
    lists = {name: [d.tensor(shape, domain) for shape in shapes] for name, domain in _LISTS.items()}
    amsgrad, nesterov = d.pick(False, True), d.pick(False, True)
    return lists | {
        "max_exp_avg_sqs": lists["max_exp_avg_sqs"] if amsgrad else [],
        "state_steps": [d.constant(d.pick(1, 2, 10), torch.float32) for _ in shapes],
        "lr": d.pick(0.5, 0.125),
        "lr_decay": d.pick(0.0, 0.5),
        "beta1": d.pick(0.9, 0.5),
        "beta2": d.pick(0.999, 0.75),
        "momentum": d.pick(0.9, 0.5),
        "dampening": 0.0 if nesterov else d.pick(0.0, 0.25),
        "weight_decay": d.pick(0.0, 0.5),
        "eps": d.pick(1e-8, 0.1),
        "amsgrad": amsgrad,
        "nesterov": nesterov,
        "maximize": d.pick(False, True),
        "is_first_step": d.chance(0.2),
    }


for _name in ("_fused_sgd", "_fused_adagrad", "_fused_adam", "_fused_adamw"):
    by_schema(f"{_name} {_name}_ {_name}.tensor_lr {_name}_.tensor_lr", _step)


def _unscale(d: Draw) -> dict[str, Any]:
    gradients = [d.tensor(d.shape(), Domain(grad=False)) for _ in range(d.pick(1, 2, 3))]
    return {"self": gradients, "found_inf": d.pick(0.0, 0.0, 1.0), "inv_scale": d.pick(0.5, 1.0, 2.0**-10)}


def _update_scale(d: Draw) -> dict[str, Any]:
    interval = d.pick(1, 2, 3)
    return {
        "self": d.tensor((), between(1, 65536, strict=True, grad=False)),
        "growth_tracker": d.constant(d.integer(0, interval - 1), torch.int32),
        "found_inf": d.pick(0.0, 1.0),
        "scale_growth_factor": d.pick(2.0, 1.5),
        "scale_backoff_factor": d.pick(0.5, 0.25),
        "growth_interval": interval,
    }


by_schema("_amp_foreach_non_finite_check_and_unscale _amp_foreach_non_finite_check_and_unscale_", _unscale)
by_schema("_amp_update_scale _amp_update_scale_", _update_scale, dtypes=_SINGLE)


def _batch(d: Draw) -> dict[str, Any]:
    shape = (d.size(2), d.size(1), *d.shape((0, 1, 2), least=1))
    channels = {name: d.tensor(shape[1:2], _STATE) for name in ("weight", "bias", "running_mean")}
    return channels | {
        "input": d.tensor(shape, Domain(mild=True, grad=False)),
        "running_var": d.tensor(shape[1:2], _SQUARES),
        "training": True,
        "momentum": d.pick(0.1, 0.5),
        "eps": d.pick(1e-5, 0.1),
    }


def _normalised(norm: Function, *args: Any) -> torch.Tensor:
    """Without an update there are no statistics to save, and each device fills their places in its own way."""
    return norm(*args)[0]


by_schema("_native_batch_norm_legit_functional batch_norm_update_stats", _batch, dtypes=WIDE)
by_schema("_batch_norm_with_update _batch_norm_with_update_functional", _batch, dtypes=WIDE)
by_schema("_batch_norm_no_update", _batch, _normalised)


def _transcripts(d: Draw, spelled: Function) -> dict[str, Any]:
    rows, length, classes = d.size(1, 9), d.size(1, 17), d.size(2, 65)
    steps = 2 * length + d.size(0, 33)
    return {
        "log_probs": d.tensor((steps, rows, classes), Domain(mild=True)),
        "targets": d.tensor((rows, length), between(1, classes - 1, strict=True), torch.int64),
        "input_lengths": spelled([steps] * rows),
        "target_lengths": spelled([length - row % 2 for row in range(rows)]),
    }


def _of_logits(loss: Function, logits: torch.Tensor, *args: Any) -> torch.Tensor:
    """The gradient is defined for the logits. The second result is a workspace, which is only partly filled."""
    return loss(logits.log_softmax(-1), *args)[0]


by_schema("_ctc_loss", lambda d: _transcripts(d, list), _of_logits, WIDE)
by_schema("_ctc_loss.Tensor", lambda d: _transcripts(d, d.constant), _of_logits, WIDE)
