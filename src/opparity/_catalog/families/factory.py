"""Operators that make a tensor from sizes and numbers."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opparity._cases.case import Domain, Tensor
from opparity._cases.draw import OMIT, Arguments, Draw, call
from opparity._catalog.keywords import Keywords, memory_format, optional
from opparity._catalog.op import ALL, FLOATS, INEXACT, INTEGERS, declare, op
from opparity._catalog.windows import MOST_OUTPUT


def _dtype(d: Draw) -> Any:
    """Left out only when the default is the dtype that the case is for."""
    return OMIT if d.dtype == torch.float32 and not d.chance(0.6) else d.dtype


def _size(d: Draw) -> tuple[int, ...]:
    """No tensor has this shape yet, so nothing else bounds it."""
    shape = d.shape()
    while math.prod(shape) > MOST_OUTPUT:
        shape = (max(shape), *sorted(shape)[1:-1])
    return shape


def _fill(d: Draw, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return d.pick(True, False, 1)
    if dtype in INTEGERS:
        return d.pick(2, 0, True, 2.5, torch.iinfo(dtype).max, torch.iinfo(dtype).min)
    special = (1 - 2j, 0.5j) if dtype.is_complex else (math.inf, -math.inf, math.nan, torch.finfo(dtype).min)
    return d.pick(2, 0, 0.1, -0.0, -2.5, True, *special)


def _model(d: Draw) -> Tensor:
    """A tensor whose values are not read."""
    return d.tensor(d.shape((1, 2, 3, 4, 0, 5)), Domain(grad=False))


def _constant(name: str, value: int | None) -> None:
    """A factory with its `_like` and `new_` forms. With no `value` it takes one as an argument."""

    def filling(d: Draw, dtype: torch.dtype) -> tuple[Any, ...]:
        return (_fill(d, dtype),) if value is None else ()

    def plain(d: Draw) -> Arguments:
        size = _size(d)
        spelled = d.pick((size,), (list(size),), size if size and value is not None else (size,))
        return call(*spelled, *filling(d, d.dtype), dtype=_dtype(d))

    def like(d: Draw) -> Arguments:
        x, dtype = _model(d), d.maybe(*ALL)
        return call(x, *filling(d, dtype or d.dtype), dtype=dtype, memory_format=memory_format(d, x.ndim))

    def new(d: Draw) -> Arguments:
        size, dtype = _size(d), d.maybe(*ALL)
        x = d.tensor(d.pick((1,), (), (0,), (2, 3)), Domain(grad=False))
        return call(x, size, *filling(d, dtype or d.dtype), dtype=dtype)

    declare(name, plain)
    declare(f"{name}_like", like)
    declare(f"Tensor.new_{name}", new)


_constant("zeros", 0)
_constant("ones", 1)
_constant("full", None)


@op("scalar_tensor")
def scalar_tensor(d: Draw) -> Arguments:
    return call(_fill(d, d.dtype), dtype=_dtype(d))


@op("Tensor.new_tensor")
def new_tensor(d: Draw) -> Arguments:
    data = d.pick(1, [0, 1, 2], [[1.5, 0.1], [3, 100]], [True, False], [])
    return call(d.tensor(d.pick((1,), (), (2, 3)), Domain(grad=False)), data, dtype=d.maybe(*ALL))


def _as_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The result is never an integer array, since the libraries round to integers in different ways."""
    return lambda *args, dtype=None, **kwargs: function(*args, **kwargs) + 0.0


@op("arange", dtypes=(*FLOATS, *INTEGERS), numpy=_as_numpy(np.arange))
def arange(d: Draw) -> Arguments:
    """Every element fits the dtype."""
    narrow = {torch.uint8: 15, torch.int8: 15, torch.int16: 4100, torch.float16: 8219}
    length = d.size(most=narrow.get(d.dtype, 2**20))
    dtype = d.pick(d.dtype, OMIT) if d.dtype in (torch.float32, torch.int64) else d.dtype
    number = float if d.floating and not dtype else int
    if not d.chance(0.7):
        return call(number(length), dtype=dtype)
    start = d.pick(number(0), number(3), *(-5,) * d.dtype.is_signed, *(0.5, -2.3, 1000.1) * d.floating)
    step = d.pick(1, 2, 7, *(-1, -3) * d.dtype.is_signed, *(0.5, 0.1, -0.3) * d.floating)
    overshoot = d.pick(0, step / 2 if d.floating else step // 2)
    # The manual lets rounding decide whether a point that falls on `end` is included.
    exact = all(2 * number % 1 == 0 for number in (start, step))
    end = start + step * length + (overshoot if exact else step / 2)
    return call(start, end, step=step if step != 1 else d.maybe(1), dtype=dtype)


def _safe_to_truncate(span: int, steps: int) -> int:
    """These steps or fewer, so that no point is left just below a whole number by a step that had to be rounded."""
    gaps = max(steps - 1, 1)
    common = math.gcd(span, gaps)
    exact_step = (gaps // common).bit_count() == 1
    # Points that miss the whole numbers do so by 1 / gaps, which must exceed float32's error.
    misses = common == 1 and gaps < 10_000
    return steps if exact_step or misses else 2 ** (gaps.bit_length() - 1) + 1


@op("linspace", dtypes=(*INEXACT, *INTEGERS), numpy=_as_numpy(np.linspace))
def linspace(d: Draw) -> Arguments:
    ends = (0, 1, 10, 100, *(-7,) * d.dtype.is_signed, *(0.1, -2.5, 1000.5) * d.floating)
    start, end = d.pick(*ends), d.pick(*ends[1:], 0, *(1 + 2j,) * d.dtype.is_complex)
    steps = d.size()
    return call(start, end, steps if d.floating else _safe_to_truncate(int(abs(end - start)), steps), dtype=_dtype(d))


@op("logspace", dtypes=INEXACT, numpy=_as_numpy(np.logspace))
def logspace(d: Draw) -> Arguments:
    start, end = d.pick(0, 1, -3, 0.1, -2.5), d.pick(1, 0, 4, -1, 2.5)
    return call(start, end, d.size(), base=d.maybe(2, 10.0, 0.5, 1, math.e), dtype=_dtype(d))


@op("eye", numpy=_as_numpy(lambda n, m=None: np.eye(n, m)))
def eye(d: Draw) -> Arguments:
    rows = d.size(most=513)
    return call(rows, m=d.maybe(d.size(most=MOST_OUTPUT // max(rows, 1))), dtype=_dtype(d))


def triangle(d: Draw) -> Arguments:
    rows = d.size(most=8219)
    columns = d.size(most=MOST_OUTPUT // max(rows, 1))
    dtype = d.maybe(d.dtype) if d.dtype == torch.int64 else d.dtype
    return call(rows, columns, offset=d.maybe(0, 1, -1, 3, -4, 100, -100), dtype=dtype)


def _indices(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, columns, offset=0, dtype=None: np.stack(function(rows, offset, columns))


declare("tril_indices", triangle, dtypes=(torch.int64, torch.int32), numpy=_indices(np.tril_indices))
declare("triu_indices", triangle, dtypes=(torch.int64, torch.int32), numpy=_indices(np.triu_indices))


def _scipy_window(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("scipy.signal.windows"), name)(*args, **kwargs)


def _window(name: str) -> None:
    def generate(d: Draw) -> Arguments:
        return call(d.size(), periodic=d.maybe(False, True), dtype=_dtype(d))

    def numpy(length: int, periodic: bool = True, dtype: Any = None) -> Any:
        return _scipy_window(name, length, sym=not periodic)

    declare(f"{name}_window", generate, dtypes=FLOATS, numpy=numpy)


_window("hann")
_window("blackman")
_window("bartlett")


def _positional(d: Draw, *parameters: Any) -> Arguments:
    """Each overload of these windows requires all the parameters before its last."""
    length = d.size()
    given = d.pick(*range(len(parameters) + 1))
    return call(length, **dict(parameters[:given]), dtype=_dtype(d))


def _hamming(length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, dtype: Any = None) -> Any:
    return _scipy_window("general_cosine", length, (alpha, beta), sym=not periodic)


@op("hamming_window", dtypes=FLOATS, numpy=_hamming)
def hamming_window(d: Draw) -> Arguments:
    return _positional(d, ("periodic", d.pick(False, True)), ("alpha", d.pick(0.5, 1)), ("beta", d.pick(0.5, 0, 0.25)))


def _kaiser(length: int, periodic: bool = True, beta: float = 12.0, dtype: Any = None) -> Any:
    return _scipy_window("kaiser", length, beta, sym=not periodic)


@op("kaiser_window", dtypes=FLOATS, numpy=_kaiser)
def kaiser_window(d: Draw) -> Arguments:
    return _positional(d, ("periodic", d.pick(False, True)), ("beta", d.pick(5, 0, 0.5, 30.0)))


def _signal_window(
    name: str, keywords: Keywords | None = None, required: Keywords | None = None, **defaults: float
) -> None:
    """`defaults` are PyTorch's, for the parameters that SciPy requires."""

    def generate(d: Draw) -> Arguments:
        given = {key: d.pick(*values) for key, values in (required or {}).items()}
        return call(d.size(), **given, **optional(d, keywords), sym=d.maybe(False, True), dtype=_dtype(d))

    def numpy(length: int, dtype: Any = None, **kwargs: Any) -> Any:
        return _scipy_window(name, length, **defaults | kwargs)

    declare(f"signal.windows.{name}", generate, dtypes=(torch.float32, torch.float64), numpy=numpy)


_signal_window("bartlett")
_signal_window("blackman")
_signal_window("cosine")
_signal_window("hamming")
_signal_window("hann")
_signal_window("nuttall")
_signal_window("exponential", {"tau": (2, 0.5, 100.0)})
_signal_window("gaussian", {"std": (2, 0.5, 100.0)}, std=1.0)
_signal_window("kaiser", {"beta": (5.0, 0.0, 30.0)}, beta=12.0)
_signal_window("general_hamming", {"alpha": (0.5, 1, 0.75)}, alpha=0.54)
_signal_window("general_cosine", required={"a": ([1.0], [0.5, 0.5], [0.46, 0.23, 0.31])})
