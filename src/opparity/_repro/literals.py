"""Source text for plain values and for the contents of tensors."""

import math
from pathlib import Path
from typing import Any

import torch

INLINE_ELEMENTS = 256

_SPELLED_BY_REPR = (type(None), bool, int, str, bytes, range, torch.dtype, torch.memory_format, torch.layout)
_INFERRED = (torch.bool, torch.int64, torch.float32, torch.complex64)
_PRELUDE = """\
from pathlib import Path


def load(offset, count, dtype):
    data = Path(__file__).with_name({name!r}).read_bytes()
    return torch.frombuffer(bytearray(data[offset : offset + count * dtype.itemsize]), dtype=dtype)
"""


def literal(value: object) -> str:
    """Source for a plain value. Subclasses raise TypeError too, since their type would be lost."""
    item: Any = value
    kind = type(value)
    if kind in _SPELLED_BY_REPR:
        return repr(value)
    if value is Ellipsis:
        return "..."
    if kind is float:
        return repr(value) if math.isfinite(item) else f'float("{value}")'
    if kind is complex:
        # `a+bj` is an addition, which loses signed zeros.
        return f"complex({literal(item.real)}, {literal(item.imag)})"
    if kind is slice:
        return f"slice({literal(item.start)}, {literal(item.stop)}, {literal(item.step)})"
    if kind is torch.device:
        return f'torch.device("{value}")'
    if kind is torch.Size:
        return f"torch.Size({literal(list(item))})"
    if kind is dict:
        return display(dict, [f"{literal(key)}: {literal(entry)}" for key, entry in item.items()])
    if kind in (tuple, list, set, frozenset):
        return display(kind, [literal(entry) for entry in item])
    raise TypeError(f"a {kind.__qualname__} has no literal form")


def display(kind: type, items: list[str]) -> str:
    """The built-in container `kind` around items that are already source."""
    body = ", ".join(sorted(items) if kind in (set, frozenset) else items)
    if kind is tuple:
        return f"({body},)" if len(items) == 1 else f"({body})"
    if kind is list:
        return f"[{body}]"
    if kind is not dict and not items:
        return f"{kind.__name__}()"
    return f"frozenset({{{body}}})" if kind is frozenset else f"{{{body}}}"


class Sidecar:
    """The raw bytes of large tensors, kept in one file beside the script."""

    def __init__(self, path: Path, names_dtypes: bool = False) -> None:
        """`names_dtypes` is for a script that may change the default dtype."""
        self.path, self.names_dtypes = path, names_dtypes
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, data: bytes) -> int:
        """The offset at which `data` will lie in the file."""
        if data not in self._offsets:
            self._offsets[data] = self._size
            self._size += len(data)
        return self._offsets[data]

    def write(self) -> None:
        if self._offsets:
            with self.path.open("wb") as file:
                file.writelines(self._offsets)

    @property
    def prelude(self) -> str:
        return _PRELUDE.format(name=self.path.name) if self._offsets else ""


def tensor_literal(tensor: torch.Tensor, sidecar: Sidecar) -> str:
    """An expression for a contiguous CPU tensor with the same dtype, shape and bits (NaN payloads aside)."""
    shape, dtype = tuple(tensor.shape), tensor.dtype
    factory_dtype = "" if dtype is torch.float32 and not sidecar.names_dtypes else f", dtype={dtype}"
    if tensor.numel() == 0:
        return f"torch.empty({shape}{factory_dtype})"
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8).reshape(len(flat), -1)
    constant = len(flat) > 1 and bool((raw == raw[0]).all())
    numbers = _numbers(flat[:1] if constant else flat) if constant or len(flat) <= INLINE_ELEMENTS else None
    if numbers is None:
        loaded = f"load({sidecar.add(raw.numpy().tobytes())}, {len(flat)}, {dtype})"
        return loaded if len(shape) == 1 else f"{loaded}.reshape({shape})"
    data_dtype = "" if dtype in _INFERRED and not sidecar.names_dtypes else f", dtype={dtype}"
    if not constant:
        return f"torch.tensor({literal(_nested(numbers, shape))}{data_dtype})"
    if not raw[0].any():
        return f"torch.zeros({shape}{factory_dtype})"
    if literal(numbers[0]) in ("True", "1", "1.0", "complex(1.0, 0.0)"):
        return f"torch.ones({shape}{factory_dtype})"
    return f"torch.full({shape}, {literal(numbers[0])}{data_dtype})"


def _nested(numbers: list[Any], shape: tuple[int, ...]) -> Any:
    for size in reversed(shape):
        numbers = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return numbers[0]


def _numbers(flat: torch.Tensor) -> list[Any] | None:
    """Python numbers that convert back to `flat`; None for packed dtypes, whose elements are not numbers."""
    try:
        if flat.is_complex():
            parts = _shortest(torch.view_as_real(flat).reshape(-1))
            return [complex(real, imag) for real, imag in zip(parts[::2], parts[1::2], strict=True)]
        return _shortest(flat) if flat.is_floating_point() else flat.tolist()
    except RuntimeError:
        return None


def _shortest(flat: torch.Tensor) -> list[float]:
    exact = flat.double().tolist()
    if flat.dtype is torch.float64:
        return exact
    # A decimal just past the largest value rounds back to it, but torch.full rejects it as an overflow.
    largest = torch.finfo(flat.dtype).max
    best = list(exact)
    for digits in range(9, 0, -1):
        rounded = [float(f"{number:.{digits}g}") for number in exact]
        stored = torch.tensor(rounded, dtype=flat.dtype, device="cpu").double().tolist()
        for index, candidate in enumerate(rounded):
            # On a tie in length the more exact one stays: 256.0 in bfloat16 or float8, not 260.0.
            if stored[index] == exact[index] and abs(candidate) <= largest:
                best[index] = min(best[index], candidate, key=lambda number: len(repr(number)))
    return best
