"""The float64 shadow of a tape's storages."""

import torch

from opparity._aten.precision import wide
from opparity._cases.layouts import overlaps
from opparity._reference.tape import Ref, Tape, Unrecordable


class Diverged(Exception):
    """A replay took a turn that the recording did not, such as another data-dependent shape."""


class Memory:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._flat: dict[int, torch.Tensor] = {}

    def read(self, ref: Ref) -> torch.Tensor:
        """The elements as a view. Callers must not write to it."""
        window = self._window(ref)
        window = window.conj().resolve_conj() if ref.conj else window
        return -window if ref.neg else window

    def write(self, ref: Ref, values: torch.Tensor) -> None:
        if tuple(values.shape) != ref.shape:
            raise Diverged
        stored, _ = self._tape.storages[ref.storage]
        if stored.to_real() != ref.dtype.to_real():
            raise Unrecordable("writes the bits of a tensor")
        values = values.conj() if ref.conj else values
        values = -values if ref.neg else values
        window = self._window(ref)
        if 0 in ref.strides and overlaps(ref.shape, ref.strides):
            distinct = tuple(slice(1 if stride == 0 else None) for stride in ref.strides)
            window, values = window[distinct], values[distinct]
        window.copy_(values)

    def adopt(self, ref: Ref, values: torch.Tensor) -> None:
        """Writes values that nothing else holds. If they fill a new storage they become it, which spares a copy."""
        stored, length = self._tape.storages[ref.storage]
        alike = (values.shape, values.stride(), values.dtype) == (ref.shape, ref.strides, wide(stored))
        lazy = ref.conj or ref.neg or values.is_conj() or values.is_neg()
        whole = values.is_contiguous() and values.numel() == length and stored == ref.dtype and not ref.offset
        if alike and whole and not lazy and ref.storage not in self._flat:
            self._flat[ref.storage] = values.view(-1)
        else:
            self.write(ref, values)

    def release(self, storage: int) -> None:
        self._flat.pop(storage, None)

    def _window(self, ref: Ref) -> torch.Tensor:
        stored, length = self._tape.storages[ref.storage]
        if ref.storage in self._tape.shared:
            self._flat[ref.storage] = self._tape.shared[ref.storage]
        elif ref.storage not in self._flat:
            source = self._tape.sources.get(ref.storage)
            self._flat[ref.storage] = flat = torch.empty(length, dtype=wide(stored))
            flat[0 if source is None else len(source) :] = 0
            if source is not None:
                flat[: len(source)] = source
        flat = self._flat[ref.storage]
        if stored.to_real() != ref.dtype.to_real():
            whole = length * stored.itemsize // ref.dtype.itemsize * ref.dtype.itemsize
            flat = flat.to(stored).view(torch.uint8)[:whole].view(ref.dtype).to(wide(ref.dtype))
        elif stored != ref.dtype:
            flat = flat.view(wide(ref.dtype))
        return flat.as_strided(ref.shape, ref.strides, ref.offset)
