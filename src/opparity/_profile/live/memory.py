"""Follows the memory of the tensors that operators return. What a kernel frees again before it ends is not seen."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._profile.rows import Row


class Memory:
    def __init__(self) -> None:
        self._alive: dict[int, weakref.ref[Any]] = {}
        self._bytes = 0

    def count(self, row: Row, args: Sequence[Any], result: Any) -> None:
        """Fills in what the call allocated, how much of all that was recorded is alive after it, and its device."""
        row.allocated = 0
        for tensor in _dense(result):
            row.device = row.device if tensor.is_cpu or tensor.is_meta else tensor.device.type
            storage = tensor.untyped_storage()
            if id(storage) not in self._alive and not any(storage is t.untyped_storage() for t in _dense(args)):
                row.allocated += self._follow(storage)
        row.peak = self._bytes

    def _follow(self, storage: torch.UntypedStorage) -> int:
        key, size = id(storage), storage.nbytes()

        def freed(_: Any) -> None:
            del self._alive[key]
            self._bytes -= size

        self._alive[key] = weakref.ref(storage, freed)
        self._bytes += size
        return size


def _dense(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _dense(item)]
    plain = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    return [value] if plain and not private.is_wrapper(value) else []
