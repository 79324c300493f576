"""Where in the user's model a call is made: the module's path, and the line."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from opparity._models.graph import Place

_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_LAYERS = str(Path(torch.nn.modules.__file__).parent / "_")[:-1]
_OURS = tuple(str(Path(__file__).parents[1] / package) for package in ("_locate", "_checks", "_torch_private"))


class Places:
    def __init__(self, model: torch.nn.Module | None) -> None:
        self.modules: list[torch.nn.Module] = []
        """Those that are running, the outermost first."""
        self._paths: dict[torch.nn.Module, str] = {} if model is None else {m: n for n, m in model.named_modules()}
        self._stack: list[str] = []

    @contextlib.contextmanager
    def followed(self, returned: Callable[[str, Any], None]) -> Iterator[None]:
        """`returned` is told of each call of a module as it ends, with its result.

        It is not kept, since a cycle through it would hold the model's weights until the next collection.
        """
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(functools.partial(self._leave, returned), always_call=True),
        ):
            yield

    def here(self) -> Place:
        return Place(self._stack[-1] if self._stack else "", _line())

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if module not in self._paths and not self._stack:
            # The subject is a function that calls a model, whose parts then go by their names in it.
            self._paths = {part: name for name, part in module.named_modules()} | self._paths
        self.modules.append(module)
        self._stack.append(self._paths.get(module, self._stack[-1] if self._stack else ""))

    def _leave(self, returned: Callable[[str, Any], None], module: torch.nn.Module, _: Any, result: Any) -> None:
        if self._stack and module in self._paths:
            returned(self._stack[-1], result)
        del self._stack[-1:], self.modules[-1:]

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """That of a parameter or buffer of a module that is running."""
        for module in reversed(self.modules):
            for name, own in (*module.named_parameters(), *module.named_buffers()):
                if own is tensor:
                    return f"{self._paths.get(module, '')}.{name}".removeprefix(".")
        return None


def _line() -> str:
    """The innermost line outside PyTorch. A model made only of PyTorch's layers has none, so a layer's will do."""
    frame, layer = inspect.currentframe(), ""
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_filename.startswith(_OURS):
        file = frame.f_code.co_filename
        if not file.startswith(_TORCH):
            return f"{file}:{frame.f_lineno}"
        if not layer and file.startswith(_LAYERS):
            layer = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return layer


def common_module(paths: Sequence[str]) -> str:
    """The innermost module that holds them all."""
    shared = []
    for names in zip(*(path.split(".") for path in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def definition_of(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
