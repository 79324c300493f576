"""Normalisation by statistics of the input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Case, Domain
from opparity._cases.draw import Arguments, Draw, at_least, call
from opparity._catalog.op import FLOATS, INEXACT, op


def _eps(d: Draw) -> Any:
    """Mostly large enough that a kernel which ignores it is seen to."""
    return d.maybe(0.5, 1e-2, 1e-3, 1e-8)


def _parameter_dtype(d: Draw) -> torch.dtype:
    """Mixed-precision models keep these in float32."""
    return torch.float32 if d.dtype in (torch.float16, torch.bfloat16) and d.chance(0.25) else d.dtype


def _affine(d: Draw, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
    return {name: d.maybe(True) and d.tensor(shape, dtype=dtype) for name in ("weight", "bias")}


def _running(d: Draw, channels: int, dtype: torch.dtype, updated: bool) -> tuple[Any, Any]:
    mean, variance = Domain(grad=False, written=updated), at_least(0, strict=True, grad=False, written=updated)
    return d.tensor((channels,), mean, dtype), d.tensor((channels,), variance, dtype)


def _standardized(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _by_channel(values: Any, x: Any) -> Any:
    return np.reshape(values, (-1, *[1] * (x.ndim - 2)))


def _numpy_batch_norm(
    x: Any, mean: Any, var: Any, weight: Any = 1, bias: Any = 0, training: bool = False, eps: float = 1e-5, **_: Any
) -> Any:
    if training:
        y = _standardized(x, (0, *range(2, x.ndim)), eps)
    else:
        y = (x - _by_channel(mean, x)) / np.sqrt(_by_channel(var, x) + eps)
    return y * _by_channel(weight, x) + _by_channel(bias, x)


def _numpy_group_norm(x: Any, groups: int, weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Any:
    y = _standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (2,), eps).reshape(x.shape)
    return y * _by_channel(weight, x) + _by_channel(bias, x)


def _numpy_layer_norm(x: Any, shape: Sequence[int], weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Any:
    return _standardized(x, tuple(range(-len(shape), 0)), eps) * weight + bias


def _numpy_rms_norm(x: Any, shape: Sequence[int], weight: Any = 1, eps: float | None = None) -> Any:
    if eps is None or np.iscomplexobj(x):
        raise NotImplementedError("The default eps depends on the working dtype, and complex input is undocumented.")
    return x / np.sqrt((x * x).mean(tuple(range(-len(shape), 0)), keepdims=True) + eps) * weight


@op("F.batch_norm", dtypes=FLOATS, numpy=_numpy_batch_norm)
def batch_norm(d: Draw) -> Arguments:
    training, dtype = d.chance(0.5) or d.maybe(False), _parameter_dtype(d)
    batch, channels, spatial = d.size(), d.size(1), d.shape((0, 1, 2, 3), least=1)
    if training and batch * math.prod(spatial) == 1:
        batch = 2
    running = (None, None) if training and d.chance(0.25) else _running(d, channels, dtype, bool(training))
    return call(
        d.tensor((batch, channels, *spatial)),
        *running,
        **_affine(d, (channels,), dtype),
        training=training,
        momentum=d.maybe(0.5, 1.0, 0.0, 0.01),
        eps=_eps(d),
    )


@op("F.instance_norm", dtypes=FLOATS)
def instance_norm(d: Draw) -> Arguments:
    batch, channels, spatial = d.size(1), d.size(1), d.shape((1, 2, 3), least=1)
    keywords, dtype = {}, _parameter_dtype(d)
    if d.chance(0.4):
        own = d.maybe(False, True)
        mean, variance = _running(d, channels, dtype, updated=own is not False)
        keywords = {"running_mean": mean, "running_var": variance, "use_input_stats": own}
        keywords["momentum"] = d.maybe(0.5, 1.0, 0.0)
    if math.prod(spatial) == 1:
        spatial = (*spatial[:-1], 2)
    return call(d.tensor((batch, channels, *spatial)), **keywords, **_affine(d, (channels,), dtype), eps=_eps(d))


def _trailing(d: Draw) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An input's shape, and the end of it that is normalised."""
    normalized = d.shape((1, 2, 3), least=1) if d.chance(0.35) else (d.size(1),)
    return (*d.shape((1, 2, 0)), *normalized), normalized


@op("F.layer_norm", dtypes=FLOATS, numpy=_numpy_layer_norm)
def layer_norm(d: Draw) -> Arguments:
    shape, normalized = _trailing(d)
    return call(d.tensor(shape), normalized, **_affine(d, normalized, _parameter_dtype(d)), eps=_eps(d))


@op("F.rms_norm", dtypes=INEXACT, numpy=_numpy_rms_norm)
def rms_norm(d: Draw) -> Arguments:
    shape, normalized = _trailing(d)
    return call(d.tensor(shape), normalized, weight=d.maybe(True) and d.tensor(normalized), eps=_eps(d))


def crashes_group_norm(case: Case) -> bool:
    """The channels-last backward kernel writes the input's gradient even when nothing asked for one."""
    x = case.tensors["x"]
    return case.backward is not None and not x.requires_grad and x.layout != "contiguous"


@op("F.group_norm", fatal=crashes_group_norm, dtypes=FLOATS, numpy=_numpy_group_norm)
def group_norm(d: Draw) -> Arguments:
    batch, groups, members, spatial = d.size(), d.size(1), d.size(1), d.shape((1, 2, 0, 3), least=1)
    if batch * members * math.prod(spatial) == 1:
        members = 2
    image = d.tensor((batch, groups * members, *spatial))
    return call(image, groups, **_affine(d, (groups * members,), _parameter_dtype(d)), eps=_eps(d))


@op("F.local_response_norm", dtypes=FLOATS)
def local_response_norm(d: Draw) -> Arguments:
    image = d.tensor((d.size(), d.size(1), *d.shape((1, 2, 3), least=1)))
    size = d.pick(1, 2, 3, 5, 4)
    return call(image, size, alpha=d.maybe(1.0, 0.1, 0.0), beta=d.maybe(0.5, 1.0, 2.0), k=d.maybe(2.0, 0.5))


@op("F.normalize", dtypes=INEXACT)
def normalize(d: Draw) -> Arguments:
    shape = d.shape((2, 1, 3, 4))
    dim = d.axis(1) if len(shape) == 1 else d.maybe(d.axis(len(shape)), d.axes(len(shape)))
    return call(d.tensor(shape), p=d.maybe(1, 2.0, 3.5, math.inf, 0.5), dim=dim, eps=d.maybe(2.0, 1e-3))
