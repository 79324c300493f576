"""An operator's arguments as plain data: numbers, strings, `Tensor`s and tuples of these, in schema order."""

import math
from typing import Any, NamedTuple

# PyTorch's ScalarType order, which is how its traces write a dtype argument: name, C++ name, bytes.
_DTYPES = (
    ("uint8", "unsigned char", 1),
    ("int8", "signed char", 1),
    ("int16", "short int", 2),
    ("int32", "int", 4),
    ("int64", "long int", 8),
    ("float16", "c10::Half", 2),
    ("float32", "float", 4),
    ("float64", "double", 8),
    ("complex32", "c10::complex<c10::Half>", 4),
    ("complex64", "c10::complex<float>", 8),
    ("complex128", "c10::complex<double>", 16),
    ("bool", "bool", 1),
    ("qint8", "c10::qint8", 1),
    ("quint8", "c10::quint8", 1),
    ("qint32", "c10::qint32", 4),
    ("bfloat16", "c10::BFloat16", 2),
)
_ITEMSIZES = {name: size for name, _, size in _DTYPES} | {"uint16": 2, "uint32": 4, "uint64": 8}
_FROM_CPP = {cpp: name for name, cpp, _ in _DTYPES} | {"long": "int64", "long long": "int64", "short": "int16"}

Arguments = tuple[Any, ...]


class Unrecorded:
    """A value that the trace left out. Branching on it raises, as arithmetic does, so no formula can guess."""

    def __bool__(self) -> bool:
        raise TypeError("this argument was not recorded")

    def __repr__(self) -> str:
        return "?"


UNRECORDED: Any = Unrecorded()
IRREGULAR = "<sparse or nested tensor>"
"""Stands for a tensor whose shape does not say how many elements it stores."""


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    dtype: str | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> float:
        return itemsize(self.dtype)

    @property
    def stored(self) -> float:
        """The bytes of its distinct elements: an expanded axis counts once."""
        if not self.strides or 0 not in self.strides:
            return self.numel * self.itemsize
        lengths = (
            length if stride else min(length, 1) for length, stride in zip(self.shape, self.strides, strict=True)
        )
        return math.prod(lengths) * self.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype or ''}[{','.join(map(str, self.shape))}]"


def itemsize(dtype: str | int | None) -> float:
    """NaN when unknown, so that it spreads to every byte count that depends on it."""
    if isinstance(dtype, int):
        return _DTYPES[dtype][2] if 0 <= dtype < len(_DTYPES) else math.nan
    if not isinstance(dtype, str):
        return math.nan
    return _ITEMSIZES.get(dtype, 1 if dtype.startswith("float8") else math.nan)


def dtype_from_cpp(name: str) -> str:
    return _FROM_CPP.get(name) or name.removeprefix("c10::").lower()


def tensors(values: Arguments) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple):
            found += tensors(value)
    return found


def to_json(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"shape": value.shape, "strides": value.strides, "dtype": value.dtype}
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return "?" if value is UNRECORDED else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return Tensor(tuple(value["shape"]), from_json(value["strides"]), value["dtype"])
    if isinstance(value, list):
        return tuple(map(from_json, value))
    return float(value) if value in ("inf", "-inf", "nan") else value
