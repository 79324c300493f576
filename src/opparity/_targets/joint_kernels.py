"""Builds all the C++ kernels of one Inductor graph in one run of the compiler, with Inductor's own source and flags.

Each run costs about a second whatever it compiles, and a batch with a product or a convolution in every call has a
kernel between each two of them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opparity._targets.base import Died
from opparity._torch_private import compilers


class _Kernel(NamedTuple):
    types: Sequence[str]
    source: str


@contextlib.contextmanager
def built_together() -> Iterator[None]:
    """The kernels that Inductor asks for in this block can be called after it."""
    library = _Library()
    with compilers.cpp_kernels_from(library.add):
        yield
    library.build()


class _Library:
    """One entry point takes the number of a kernel, and then the arguments of all of them."""

    def __init__(self) -> None:
        self._kernels: list[_Kernel] = []
        self._spans: list[range] = []
        self._types: list[str] = []

    def add(self, types: Sequence[str], source: str) -> Callable[..., None]:
        self._kernels.append(_Kernel(types, source))
        self._spans.append(range(len(self._types), len(self._types) + len(types)))
        self._types += types
        return functools.partial(self._call, len(self._kernels) - 1)

    def build(self) -> None:
        if self._kernels:
            self._unused: list[Any] = [torch.empty(0) if "*" in name else 0 for name in self._types]
            self._entry = compilers.build_cpp_kernel(["int64_t", *self._types], self._source())

    def _call(self, number: int, *arguments: Any) -> None:
        if any(isinstance(each, torch.Tensor) and each.numel() and not each.data_ptr() for each in arguments):
            raise Died("a kernel is handed a tensor without memory, which would crash the process")
        span = self._spans[number]
        self._entry(number, *self._unused[: span.start], *arguments, *self._unused[span.stop :])

    def _source(self) -> str:
        lines = [f"#define kernel kernel{n}\n{each.source}\n#undef kernel" for n, each in enumerate(self._kernels)]
        parameters = ["int64_t number", *(f"{name} a{place}" for place, name in enumerate(self._types))]
        lines.append(f'extern "C" void kernel({", ".join(parameters)}) {{')
        for number, span in enumerate(self._spans):
            lines.append(f"    if (number == {number}) kernel{number}({', '.join(f'a{place}' for place in span)});")
        return "\n".join([*lines, "}"])
