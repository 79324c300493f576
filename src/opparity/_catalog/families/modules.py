"""Layers with parameters, buffers or a training mode."""

import functools
from typing import Any

import torch

from opparity._cases.draw import Draw, call
from opparity._catalog.families.matmul import CHAINED
from opparity._catalog.families.normalization import crashes_group_norm
from opparity._catalog.stateful import Both, module, module_op

_MOST_FEATURES = 2051


def _weight_normalised_linear(in_features: int, out_features: int, bias: bool = True) -> torch.nn.Module:
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(in_features, out_features, bias))


def _linear(d: Draw) -> Both:
    inputs, outputs = d.size(1, 8219), d.size(1, 257)
    x = d.tensor((*d.shape((1, 2, 0), most=257), inputs))
    return call(inputs, outputs, bias=d.maybe(True, False)), call(x)


module("nn.Linear", _linear)
module("nn.WeightNormLinear", _linear, fn=_weight_normalised_linear)


@module_op("nn.Bilinear")
def _bilinear(d: Draw) -> Both:
    batch, left, right = d.shape((1, 2, 0), most=35), d.size(1, 67), d.size(1, 67)
    made = call(left, right, d.size(1, 9), bias=d.maybe(True, False))
    return made, call(d.tensor((*batch, left), CHAINED), d.tensor((*batch, right), CHAINED))


def _convolution(rank: int, transposed: bool, d: Draw) -> Both:
    groups, stride, dilation = d.maybe(1, 2), d.maybe(1, 2), d.maybe(1, 2)
    inputs, outputs = (d.size(1, 17) * (groups or 1) for _ in range(2))
    kernel = d.pick(1, 3, 2, (3, 1, 2)[:rank])
    options: dict[str, Any] = {"padding": d.maybe(0, 1, *["same", "valid"] * (not transposed and stride != 2))}
    if transposed:
        options["output_padding"] = d.maybe(0, *[1] * (stride == 2))
    else:
        options["padding_mode"] = d.maybe("zeros", "reflect", "replicate", "circular")
    space = [2 * (dilation or 1) + size for size in d.shape(rank, least=1, most=(1025, 67, 17)[rank - 1])]
    x = d.tensor((*d.shape((1, 0), most=9), inputs, *space))
    made = call(
        inputs, outputs, kernel, stride=stride, dilation=dilation, groups=groups, **options, bias=d.maybe(False)
    )
    return made, call(x)


def _running_norm(ranks: tuple[int, ...], d: Draw) -> Both:
    channels, rank = d.size(1, _MOST_FEATURES), d.pick(*ranks)
    # Statistics need more than one value for each channel.
    space = (*d.shape(rank - 1, least=1), d.size(2)) if rank else ()
    made = call(
        channels,
        eps=d.maybe(1e-5, 0.1),
        momentum=d.maybe(0.1, 0.7, 0.0, 1.0, *[None] * (0 in ranks)),
        affine=d.maybe(True, False),
        track_running_stats=d.maybe(True, False),
    )
    return made, call(d.tensor((d.size(1 if rank else 2), channels, *space)))


for _rank in (1, 2, 3):
    module(f"nn.Conv{_rank}d", functools.partial(_convolution, _rank, False))
    module(f"nn.ConvTranspose{_rank}d", functools.partial(_convolution, _rank, True))
    _ranks = (0, 1) if _rank == 1 else (_rank,)
    module(f"nn.BatchNorm{_rank}d", functools.partial(_running_norm, _ranks), modes=True)
    module(f"nn.InstanceNorm{_rank}d", functools.partial(_running_norm, (_rank,)), modes=True)


def _trailing_norm(d: Draw, **options: Any) -> Both:
    shape = d.shape((1, 2), least=1)
    normalised = shape[0] if len(shape) == 1 and not d.chance(0.3) else shape
    made = call(normalised, eps=d.maybe(1e-5, 0.1), elementwise_affine=d.maybe(True, False), **options)
    return made, call(d.tensor((*d.shape((1, 2, 0)), *shape)))


module("nn.LayerNorm", lambda d: _trailing_norm(d, bias=d.maybe(True, False)))
module("nn.RMSNorm", _trailing_norm)


@module_op("nn.GroupNorm", fatal=crashes_group_norm)
def _group_norm(d: Draw) -> Both:
    groups = d.size(1, 35)
    channels = groups * d.size(1, 129)
    made = call(groups, channels, eps=d.maybe(1e-5, 0.1), affine=d.maybe(True, False))
    return made, call(d.tensor((d.size(1), channels, *d.shape((1, 2, 3), least=2))))


@module_op("nn.PReLU")
def _prelu(d: Draw) -> Both:
    x = d.tensor(d.shape((2, 3, 4), least=1))
    return call(num_parameters=d.maybe(1, x.shape[1])), call(x)


_NOT_THE_DERIVATIVE = {"finite_differences": "padding_idx and scale_grad_by_freq change the gradient by definition"}


@module_op("nn.Embedding", limits=_NOT_THE_DERIVATIVE)
def _embedding(d: Draw) -> Both:
    rows = d.size(1)
    made = call(rows, d.size(1, 129), padding_idx=d.maybe(0, -1), scale_grad_by_freq=d.maybe(False, True))
    return made, call(d.indices(d.shape((1, 2, 0), most=_MOST_FEATURES), rows, dtype=d.pick(torch.int64, torch.int32)))


@module_op("nn.EmbeddingBag", limits=_NOT_THE_DERIVATIVE)
def _embedding_bag(d: Draw) -> Both:
    rows, mode = d.size(1), d.maybe("mean", "sum", "max")
    indices = d.indices(d.shape(2, least=1, most=_MOST_FEATURES), rows)
    weights = d.maybe(d.tensor(indices.shape)) if mode == "sum" else d.maybe(None)
    made = call(rows, d.size(1, 129), mode=mode, padding_idx=d.maybe(0, -1))
    return made, call(indices, per_sample_weights=weights)


@module_op("nn.Dropout nn.AlphaDropout", modes=True)
def _dropout(d: Draw) -> Both:
    return call(p=d.maybe(0.5, 0.1, 0.0, 1.0)), call(d.tensor(d.shape()))
