"""Watches a few calls of a user's subject, to learn which of the costlier checks it needs."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._cases.buffers import InputBuffers
from opparity._cases.case import Case
from opparity._checks.guards import Guards
from opparity._checks.pending import out_of_scope
from opparity._checks.reference import CallConvention, run_reference, stage
from opparity._checks.registration import CustomCalls
from opparity._checks.runs import execute_alone
from opparity._checks.subject import Subject
from opparity._torch_private import compilers

_ADDRESSES = ("data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__")


@dataclass(frozen=True)
class Survey:
    custom_operators: bool = False
    raw_memory: bool = False
    """It may write through pointers, so its tensors get guard zones. A compiled subject cannot have them."""


def survey(subject: Subject, cases: Sequence[Case], device: str) -> Survey:
    watcher, guards = _Watcher(), _Allocations()
    with compilers.compiled_calls() as compiled:
        for case in cases:
            # The checks report whatever goes wrong here.
            with contextlib.suppress(Exception):
                if subject.op is not None:
                    case = run_reference(subject, case, device).case
                if not out_of_scope(subject, case):
                    with guards:
                        run = stage(
                            subject, subject.function, case, InputBuffers.of(case), CallConvention(device=device)
                        )
                    with compilers.uncompiled(), guards, guards.counting(), watcher:
                        execute_alone(run, case.seed)
    raw = bool(watcher.calls) or watcher.takes_addresses or guards.leaves_memory_empty
    return Survey(bool(watcher.calls), raw and not compiled)


class _Watcher(CustomCalls):
    takes_addresses = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.takes_addresses |= getattr(function, "__name__", "") in _ADDRESSES
        return super().__torch_function__(function, types, args, kwargs)


class _Allocations(Guards):
    """An extension in C++ takes its addresses unseen. What shows is a new tensor that no operator then fills."""

    def __init__(self) -> None:
        super().__init__()
        self._empty: list[torch.UntypedStorage] = []
        self._counts = False

    @property
    def leaves_memory_empty(self) -> bool:
        return bool(self._empty)

    @contextlib.contextmanager
    def counting(self) -> Any:
        self._counts = True
        try:
            yield
        finally:
            self._counts = False

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().dispatch(op, args, kwargs)
        if self._counts and type(result) is torch.Tensor and result.layout == torch.strided and result.numel():
            storage = result.untyped_storage()
            if "empty" in private.op_name(op):
                self._empty.append(storage)
            elif any(parameter.written for parameter in private.parameters(op)):
                self._empty = [other for other in self._empty if other is not storage]
        return result
