"""The safetensors half of a golden. A tensor is named by its contents, so each is stored once."""

import hashlib
import math
from collections.abc import Sequence

import safetensors
import safetensors.torch
import torch

from opparity._cases import layouts
from opparity._cases.case import Tensor, dtype_name
from opparity._cases.values import values_of, with_values
from opparity._goldens.schema import Array

MOST_BYTES = 2**30
"""In the tensors of one stored case."""
_NATIVE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_NATIVE |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
"""What every release of safetensors holds. Other dtypes are stored as pairs or as bytes."""


class Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def add(self, tensor: torch.Tensor) -> Array:
        spec = with_values(Tensor((), tensor.dtype), tensor)
        assert isinstance(spec.values, bytes)
        digest = hashlib.sha256(f"{spec.dtype}{spec.shape}".encode() + spec.values)
        key = digest.hexdigest()[:16] if spec.numel else ""
        if key:
            self.tensors[key] = spec
        return Array(data=key, dtype=dtype_name(spec.dtype), shape=spec.shape)

    def add_bound(self, bound: torch.Tensor) -> str:
        """Rounded up to bfloat16, which widens it by under 1%, unless that cannot hold it. Zeros get the empty key."""
        if not bound.any():
            return ""
        narrow = (bound * (1 + 2**-7)).bfloat16()
        fits = ((narrow >= bound) & (narrow <= bound * 1.02)) | bound.isnan()
        return self.add(narrow if fits.all() else bound.double()).data


def packed(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({key: _storable(values_of(spec)) for key, spec in tensors.items()})


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor if tensor.dtype in _NATIVE else tensor.reshape(-1).view(torch.uint8)


def unpacked(data: bytes) -> dict[str, bytes]:
    try:
        return {key: bytes(entry["data"]) for key, entry in safetensors.deserialize(data)}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is not a safetensors file ({error})") from None


class Reader:
    """Hands out one case's tensors, and counts the memory that they will need. Raises ValueError."""

    def __init__(self, stored: dict[str, bytes]) -> None:
        self._stored = stored
        self.size = 0

    def spec(self, array: Array) -> Tensor:
        dtype = vars(torch).get(array.dtype)
        if not isinstance(dtype, torch.dtype) or array.dtype.startswith(("qint", "quint")):
            raise ValueError(f"this PyTorch has no plain dtype {array.dtype}")
        if math.prod(size or 1 for size in array.shape) >= 2**62:
            raise ValueError(f"no tensor has the shape {list(array.shape)}")
        data = self._bytes(array.data)
        if len(data) != math.prod(array.shape) * dtype.itemsize:
            raise ValueError(f"the tensor {array.data!r} does not hold {array.dtype}{list(array.shape)}")
        self._claim(len(data))
        return Tensor(array.shape, dtype, data)

    def bound(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """A bound, or an excuse's bits. The width of its elements tells the dtype."""
        dtype = {1: "uint8", 2: "bfloat16"}.get(len(self._bytes(key)) // max(math.prod(shape), 1), "float64")
        return self.spec(Array(data=key, dtype=dtype, shape=shape))

    def geometry(self, spec: Tensor, strides: Sequence[int], offset: int, extent: int | None) -> layouts.Geometry:
        if len(strides) != spec.ndim:
            raise ValueError(f"the strides {list(strides)} do not fit the shape {list(spec.shape)}")
        span = layouts.span(spec.shape, strides, offset)
        if extent is not None and span > extent:
            raise ValueError("a tensor reaches beyond its storage")
        self._claim(max((extent or span) - spec.numel, 0) * spec.dtype.itemsize)
        return layouts.Geometry(tuple(strides), offset, span if extent is None else extent)

    def _bytes(self, key: str) -> bytes:
        if key and key not in self._stored:
            raise ValueError(f"the tensor {key!r} is missing")
        return self._stored[key] if key else b""

    def _claim(self, size: int) -> None:
        self.size += size
        if self.size > MOST_BYTES:
            raise ValueError(f"its tensors would fill more than {MOST_BYTES // 2**20:,} MiB")
