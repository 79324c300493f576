"""Softmax, its relatives, and the fused forms that frameworks ship as one kernel.

The NumPy references share no code with the PyTorch side. Where no label counts, the mean loss is 0/0, as in PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, between, call
from opparity._catalog.op import FLOATS, declare, op
from opparity._torch_private import softmax_backward


def flattened(input: torch.Tensor, axis: int = 1) -> torch.Tensor:
    """Softmax over all the axes from `axis` on, taken as one."""
    return input.flatten(axis).softmax(-1).reshape(input.shape)


def gradient(output: torch.Tensor, grad_output: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """The gradient at softmax's input, from its output and the gradient at that."""
    return softmax_backward(grad_output, output, dim)


def with_loss(
    logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None, dim: int = -1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Probabilities along `dim`, and the mean cross entropy with one weight a sample.

    `labels` holds one class a sample, or -100 to ignore it; or a distribution a sample, along its last axis.
    """
    rows = logits.movedim(dim, -1).reshape(-1, logits.size(dim))
    soft = labels.is_floating_point()
    targets = labels.reshape(rows.shape) if soft else labels.flatten()
    if weights is None:
        return logits.softmax(dim), F.cross_entropy(rows, targets)
    counted = weights.flatten() if soft else weights.flatten() * (targets != -100)
    return logits.softmax(dim), (F.cross_entropy(rows, targets, reduction="none") * counted).sum() / counted.sum()


def spatial_loss(
    logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None, ignore_index: int = -100
) -> tuple[torch.Tensor, torch.Tensor]:
    """Probabilities over the channels of N x C x H x W logits, and the mean cross entropy with one weight a pixel."""
    if weights is None:
        return logits.softmax(1), F.cross_entropy(logits, labels, ignore_index=ignore_index)
    counted = weights * (labels != ignore_index)
    losses = F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")
    return logits.softmax(1), (losses * counted).sum() / counted.sum()


def _numpy_log_softmax(x: Any, dim: Any) -> Any:
    shifted = x - np.max(x, axis=dim, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=dim, keepdims=True))


def _numpy_softmax(x: Any, dim: Any) -> Any:
    powers = np.exp(x - np.max(x, axis=dim, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis=dim, keepdims=True)


def _numpy_flattened(x: Any, axis: int = 1) -> Any:
    return _numpy_softmax(x, tuple(range(axis % x.ndim, x.ndim)))


def _numpy_gradient(output: Any, grad_output: Any, dim: int = -1) -> Any:
    return output * (grad_output - (grad_output * output).sum(axis=dim, keepdims=True))


def _numpy_loss(logits: Any, labels: Any, weights: Any = None, dim: int = -1, ignore_index: int = -100) -> Any:
    logs = np.moveaxis(_numpy_log_softmax(logits, dim), dim, -1)
    counted = np.ones(logs.shape[:-1]) if weights is None else weights
    if labels.dtype.kind == "f":
        losses = -(labels * logs).sum(-1)
    else:
        kept = labels != ignore_index
        losses = -np.take_along_axis(logs, np.where(kept, labels, 0)[..., None], -1)[..., 0]
        counted = counted * kept
    return _numpy_softmax(logits, dim), np.sum(losses * counted) / np.sum(counted)


def _numpy_spatial_loss(logits: Any, labels: Any, weights: Any = None, ignore_index: int = -100) -> Any:
    return _numpy_loss(logits, labels, weights, 1, ignore_index)


def _normalising(names: str, numpy: Callable[..., Any], *, dim_by_keyword: bool = False) -> None:
    def generate(d: Draw) -> Arguments:
        shape = d.shape((2, 1, 3, 4, 0))
        x, dim, dtype = d.tensor(shape), d.axis(len(shape)), d.maybe(torch.float32, torch.float64, d.dtype)
        # nn.functional lets `dim` be left out, but that is deprecated.
        return call(x, dim=dim, dtype=dtype) if dim_by_keyword else call(x, dim, dtype=dtype)

    declare(names, generate, dtypes=FLOATS, numpy=numpy)


_normalising("softmax special.softmax", _numpy_softmax)
_normalising("log_softmax special.log_softmax", _numpy_log_softmax)
_normalising("nn.functional.softmax", _numpy_softmax, dim_by_keyword=True)
_normalising("nn.functional.log_softmax", _numpy_log_softmax, dim_by_keyword=True)
_normalising("nn.functional.softmin", lambda x, dim: _numpy_softmax(-x, dim), dim_by_keyword=True)


@op("softmax.flattened", fn=flattened, dtypes=FLOATS, numpy=_numpy_flattened)
def _flattened(d: Draw) -> Arguments:
    shape = d.shape((2, 3, 4))
    return call(d.tensor(shape), axis=d.axis(len(shape)) if d.chance(0.7) else OMIT)


@op("softmax.gradient", fn=gradient, dtypes=FLOATS, numpy=_numpy_gradient)
def _gradient(d: Draw) -> Arguments:
    shape = d.shape((2, 1, 3, 4))
    dim = d.axis(len(shape)) if d.chance(0.5) else OMIT
    is_last = dim is OMIT or dim in (-1, len(shape) - 1)
    output = d.tensor(shape, Domain(structure="simplex") if is_last else between(0, 1, strict=True))
    return call(output, d.tensor(shape), dim=dim)


@op("softmax.with_loss", fn=with_loss, dtypes=FLOATS, numpy=_numpy_loss)
def _with_loss(d: Draw) -> Arguments:
    samples, classes = d.shape((1, 2, 3)), d.size(1)
    dim = d.axis(len(samples) + 1) if d.chance(0.4) else OMIT
    position = len(samples) if dim is OMIT else dim % (len(samples) + 1)
    logits = d.tensor((*samples[:position], classes, *samples[position:]))
    soft = d.chance(0.35)
    labels = d.tensor((*samples, classes), Domain(structure="simplex")) if soft else _labels(d, samples, classes, -100)
    return call(logits, labels, weights=_weights(d, samples), dim=dim)


@op("softmax.spatial_loss", fn=spatial_loss, dtypes=FLOATS, numpy=_numpy_spatial_loss)
def _spatial_loss(d: Draw) -> Arguments:
    batch, classes, image = d.size(), d.size(1), d.shape(2, least=1)
    ignore_index = d.maybe(-1, 255, 0)
    labels = _labels(d, (batch, *image), classes, -100 if ignore_index is OMIT else ignore_index)
    logits = d.tensor((batch, classes, *image))
    return call(logits, labels, weights=_weights(d, labels.shape), ignore_index=ignore_index)


def _labels(d: Draw, shape: tuple[int, ...], classes: int, ignored: int) -> Tensor:
    if d.chance(0.1):
        return d.tensor(shape, between(ignored, ignored, strict=True), torch.int64)
    return d.indices(shape, classes, also=(ignored,))


def _weights(d: Draw, shape: tuple[int, ...]) -> Any:
    if not d.chance(0.5):
        return OMIT
    return d.tensor(shape, between(0, 0 if d.chance(0.15) else math.inf, strict=True, mild=True, grad=False))
