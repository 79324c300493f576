"""Discrete Fourier transforms and their helpers."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opparity._cases import layouts
from opparity._cases.case import Case
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.op import ALL, FLOATS, REAL, declare

_NORMS = ("ortho", "forward", "backward")
_FROM_REAL = ("rfft", "ihfft")
_TO_REAL = ("irfft", "hfft")
_LONGEST_SAFE = 16


def _scipy(name: str, axes: str) -> Callable[..., Any]:
    def reference(x: Any, dim: Any = None, **keywords: Any) -> Any:
        where = {} if dim is None else {axes: dim}
        return getattr(importlib.import_module("scipy.fft"), name)(x, **where, **keywords)

    return reference


def _resized(d: Draw, size: int, halved: bool) -> int:
    """A signal length that keeps, pads or trims an axis. `halved` axes hold one side of a spectrum."""
    full = 2 * size - 1 if halved else size
    return max(1, d.pick(full, full + 1, full - 1, full // 2, full + 3))


def _shape(d: Draw, ranks: tuple[int, ...], halved: bool) -> tuple[int, ...]:
    # One bin would stand for a signal of no length.
    return d.shape(ranks, least=2 if halved else 1)


def _overruns(case: Case) -> bool:
    """MKL writes past a buffer in a complex transform of several axes, if the batch is interleaved with a long one."""
    x, lengths = case.tensors["x"], case.kwargs.get("s") or ()
    if x.ndim < 3:
        return False
    count = 2 if case.op.endswith("2") else len(lengths) or x.ndim
    axes = [axis % x.ndim for axis in case.kwargs.get("dim") or range(-count, 0)]
    # These treat their last axis in a step of its own, and as part of the batch in the complex one.
    together = axes[:-1] if "hfft" in case.op or "irfft" in case.op else axes
    batch = [axis for axis in range(x.ndim) if axis not in together and (x.shape[axis] > 1 or axis in axes)]
    if len(together) < 2 or max(*(x.shape[axis] for axis in together), *lengths) <= _LONGEST_SAFE:
        return False
    others = ("contiguous", case.backward.cotangent if case.backward else "contiguous")
    geometries = [x.geometry, *(layouts.geometry(name, x.shape) for name in others if layouts.applies(name, x.shape))]
    return any(strides[one] <= strides[other] for strides, *_ in geometries for one in batch for other in together)


def _transforms(name: str) -> None:
    """Declare the one-, two- and n-dimensional forms."""
    halved = name in _TO_REAL

    def along_one(d: Draw) -> Arguments:
        shape = _shape(d, (1, 2, 3), halved)
        dim = d.axis(len(shape)) if d.chance(0.5) else OMIT
        n = _resized(d, shape[-1 if dim is OMIT else dim], halved) if d.chance(0.4) else OMIT
        return call(d.tensor(shape), n=n, dim=dim, norm=d.maybe(*_NORMS))

    def along(d: Draw, shape: tuple[int, ...], dim: Any, default: tuple[int, ...]) -> Arguments:
        axes = dim or default
        lengths = OMIT
        if d.chance(0.4):
            lengths = tuple(-1 if d.chance(0.1) else _resized(d, shape[a], halved and a == axes[-1]) for a in axes)
        return call(d.tensor(shape), s=lengths, dim=dim, norm=d.maybe(*_NORMS))

    def along_two(d: Draw) -> Arguments:
        shape = _shape(d, (2, 3, 4), halved)
        return along(d, shape, d.maybe((0, 1), (-1, -2), (0, -1)), (-2, -1))

    def along_many(d: Draw) -> Arguments:
        shape = _shape(d, (1, 2, 3, 4), halved)
        return along(d, shape, d.axes(len(shape)) if d.chance(0.5) else OMIT, tuple(range(len(shape))))

    dtypes = REAL if name in _FROM_REAL else ALL
    declare(f"fft.{name}", along_one, dtypes=dtypes, numpy=_scipy(name, "axis"))
    declare(f"fft.{name}2", along_two, dtypes=dtypes, fatal=_overruns, numpy=_scipy(f"{name}2", "axes"))
    declare(f"fft.{name}n", along_many, dtypes=dtypes, fatal=_overruns, numpy=_scipy(f"{name}n", "axes"))


def _shift(d: Draw) -> Arguments:
    shape = d.shape((1, 2, 3, 4))
    return call(d.tensor(shape), dim=d.maybe(d.axis(len(shape)), d.axes(len(shape))))


def _frequencies(d: Draw) -> Arguments:
    return call(d.size(1), d=d.maybe(2, 0.5, 0.1, 1 / 44_100), dtype=d.dtype)


for _name in ("fft", "ifft", *_FROM_REAL, *_TO_REAL):
    _transforms(_name)
declare("fft.fftshift", _shift, numpy=lambda x, dim=None: np.fft.fftshift(x, dim))
declare("fft.ifftshift", _shift, numpy=lambda x, dim=None: np.fft.ifftshift(x, dim))
declare("fft.fftfreq", _frequencies, dtypes=FLOATS, numpy=lambda n, dtype, d=1.0: np.fft.fftfreq(n, d))
declare("fft.rfftfreq", _frequencies, dtypes=FLOATS, numpy=lambda n, dtype, d=1.0: np.fft.rfftfreq(n, d))
