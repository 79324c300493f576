"""PyTorch's process-wide switches, which a subject or its file may set and must not leave set."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opparity import _torch_private as private
from opparity._torch_private import compilers

Flags = Mapping[str, Any]
"""Values of switches, each by the statement that sets it, with `{!r}` for the value."""

_SWITCHES = private.switches()
_READERS = [read for read, _ in _SWITCHES.values()]
_DTYPE, _DEVICE, _GRAD = (f"torch.set_{name}({{!r}})" for name in ("default_dtype", "default_device", "grad_enabled"))


def current() -> Flags:
    return _named(_read())


def _read() -> list[Any]:
    return list(map(operator.call, _READERS))


def _named(values: list[Any]) -> Flags:
    return dict(zip(_SWITCHES, values, strict=True))


def changed_since(before: Flags) -> Flags:
    return {statement: value for statement, value in current().items() if value != before[statement]}


def inherited(flags: Flags) -> Flags:
    """Those that hold for a subject's runs. The case decides about gradients, and the settings about the device."""
    return {statement: value for statement, value in flags.items() if statement not in (_GRAD, _DEVICE)}


def adopt(flags: Flags) -> None:
    """Sets for good those that cannot disturb opparity's own code."""
    _set({**current(), **{statement: value for statement, value in inherited(flags).items() if statement != _DTYPE}})


def default_dtype() -> Flags:
    """The caller's, which holds for the subject and not for opparity's own code."""
    return {} if torch.get_default_dtype() == torch.float32 else {_DTYPE: torch.get_default_dtype()}


def statements(flags: Flags) -> list[str]:
    return [statement.format(value) for statement, value in flags.items() if value is not None]


@contextlib.contextmanager
def in_force(flags: Flags) -> Iterator[None]:
    """Sets these flags for a block, and afterwards puts every switch back as it was."""
    before, threads, grad = _read(), torch.autograd.is_multithreading_enabled(), torch.is_grad_enabled()
    try:
        # Inference mode has no setter, but leaving this block restores it. Entering it resets autograd's modes.
        with private.InferenceMode(torch.is_inference_mode_enabled()):
            torch.autograd.set_multithreading_enabled(threads)
            _set({**_named(before), **flags} if flags else {_GRAD: grad})
            yield
    finally:
        if _read() != before:
            _set(_named(before))


@contextlib.contextmanager
def neutral() -> Iterator[None]:
    """For opparity's own code, which makes its tensors in float32 whatever the caller's default is.

    What it makes the caller's compiled functions compile is forgotten afterwards.
    """
    with in_force({_DTYPE: torch.float32}), compilers.compilations_forgotten():
        yield


def _set(flags: Flags) -> None:
    for statement, value in flags.items():
        read, write = _SWITCHES[statement]
        if read() != value:
            write(value)
