"""Real tensors for a case, with its strides, offsets and aliasing, and poison in the gaps."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch

from opparity._cases.case import Case, Tensor
from opparity._cases.values import peek


@dataclass(frozen=True)
class Inputs:
    """One copy of a case's tensors, for one run."""

    tensors: dict[str, torch.Tensor]
    buffers: dict[str | int, torch.Tensor]
    """The whole storages, flat. One that is nothing but one tensor's elements in order may be left out."""


class InputBuffers:
    """The master copy of a set of tensors, from which each run gets its own."""

    def __init__(self, specs: dict[str, Tensor], negated: str | None = None) -> None:
        self.specs = specs
        self.values = {name: peek(spec) for name, spec in specs.items()}
        """The elements as they are stored."""
        if negated:
            self.values[negated] = self.values[negated].neg()
        self.buffers: dict[str | int, torch.Tensor] = {}
        for name, spec in specs.items():
            self._store(name, spec)
        self._plain = {name for name, spec in specs.items() if _is_plain(spec, self.values[name])}

    @classmethod
    def of(cls, case: Case) -> "InputBuffers":
        return cls(case.tensors, next(iter(case.tensors)) if case.producer == "neg" else None)

    def key(self, name: str) -> str | int:
        storage = self.specs[name].storage
        return name if storage is None else storage

    def fresh(self, device: str = "cpu", names: Collection[str] | None = None) -> Inputs:
        """Of the named tensors, or of all."""
        buffers: dict[str | int, torch.Tensor] = {}
        made: dict[tuple[object, ...], torch.Tensor] = {}
        tensors = {}
        for name in self.specs if names is None else names:
            spec = self.specs[name]
            if name in self._plain and device == "cpu":
                tensors[name] = self.values[name].clone().requires_grad_(spec.requires_grad)
                continue
            key = self.key(name)
            if key not in buffers:
                stays = device == "cpu" or key in self._on_host
                buffers[key] = self.buffers[key].clone() if stays else self.buffers[key].to(device)
            if (identity := (key, spec.shape, spec.geometry, spec.requires_grad)) not in made:
                made[identity] = view(buffers[key], spec).detach().requires_grad_(spec.requires_grad)
            tensors[name] = made[identity]
        return Inputs(tensors, buffers)

    @cached_property
    def _on_host(self) -> set[str | int]:
        return {self.key(name) for name, spec in self.specs.items() if spec.on_host}

    def gaps(self, key: str | int) -> torch.Tensor:
        """A mask of the storage's elements that belong to no tensor."""
        mask = torch.ones(self.buffers[key].shape, dtype=torch.bool)
        for name, spec in self.specs.items():
            if self.key(name) == key:
                view(mask, spec).fill_(False)
        return mask

    def _store(self, name: str, spec: Tensor) -> None:
        key, values = self.key(name), self.values[name]
        if spec.layout == "contiguous" and spec.given is None and key not in self.buffers:
            self.buffers[key] = values.view(-1)
            return
        if key not in self.buffers:
            self.buffers[key] = poisoned(spec.geometry.extent, spec.dtype)
        distinct = tuple(slice(1 if stride == 0 else None) for stride in spec.geometry.strides)
        view(self.buffers[key], spec)[distinct].copy_(values[distinct])


def _is_plain(spec: Tensor, values: torch.Tensor) -> bool:
    """Whether a clone of the values is the tensor, with its strides and all of its storage."""
    alone = spec.layout == "contiguous" and spec.given is None and spec.storage is None
    return alone and values.stride() == spec.geometry.strides


def view(buffer: torch.Tensor, spec: Tensor) -> torch.Tensor:
    strides, offset, _ = spec.geometry
    return buffer.as_strided(spec.shape, strides, offset)


def poisoned(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Elements that spoil what reads them. Signalling NaNs also show a write of their own value times anything."""
    bits = {torch.float16: 0x7D01, torch.bfloat16: 0x7FA1, torch.float32: 0x7FA00001, torch.float64: 0x7FF4 << 48}
    if (real := dtype.to_real()) not in bits:
        return torch.full((count,), torch.nan if dtype.is_floating_point else 113, dtype=dtype, device="cpu")
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize]
    return torch.full((count * dtype.itemsize // real.itemsize,), bits[real], dtype=words, device="cpu").view(dtype)


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """For flat buffers of one dtype."""
    return left.numel() == 0 or torch.equal(left.view(torch.uint8), right.view(torch.uint8))
