"""The module and the source line that a call comes from.

Both are read off the Python stack. Module hooks would switch off fast paths and break compiled graphs.
"""

import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from opparity import _torch_private as private

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<frozen ")
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or (file.startswith(_STANDARD) and "-packages" not in file))


class Callers:
    def __init__(self, model: torch.nn.Module | None = None) -> None:
        # By identity, since modules may define equality. An entry goes with its module, whose id can be reused.
        self._names: dict[int, tuple[str, weakref.ref[torch.nn.Module]]] = {}
        self.classes: dict[str | None, str] = {}
        """By the name of each module."""
        if model is not None:
            self._learn(model, "")
            self._remember(model, type(model).__name__)

    def here(self) -> tuple[str | None, str | None]:
        """The innermost module's name, and the innermost line outside PyTorch."""
        module = source = None
        outside = True
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (source is None or outside):
            code = frame.f_code
            if outside and code is private.MODULE_CALL:
                module, outside = self._name(frame), False
            elif code is private.BACKWARD_CALL:
                outside = False
            elif source is None and _is_users(code.co_filename):
                source = sys.intern(f"{code.co_filename}:{frame.f_lineno}")
            frame = frame.f_back
        return module, source

    def _name(self, frame: FrameType) -> str:
        key = id(frame.f_locals["self"])
        if key not in self._names:
            parent = None
            for module in reversed(list(_running(frame))):
                self._learn(module, self._known(module) or self._invent(module, parent))
                parent = module
        return self._names[key][0]

    def _known(self, module: torch.nn.Module) -> str | None:
        return self._names[id(module)][0] if id(module) in self._names else None

    def _invent(self, module: torch.nn.Module, parent: torch.nn.Module | None) -> str:
        """A module that is no other's attribute goes by its class."""
        name = type(module).__name__ if parent is None else f"{self._known(parent)}.{type(module).__name__}"
        taken = {known for known, _ in list(self._names.values())}
        numbered = (f"{name}#{number}" for number in range(2, len(taken) + 3))
        return next(candidate for candidate in (name, *numbered) if candidate not in taken)

    def _learn(self, root: torch.nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            if id(module) not in self._names:
                self._remember(module, name)

    def _remember(self, module: torch.nn.Module, name: str) -> None:
        names, key = self._names, id(module)
        self.classes[name] = type(module).__name__
        names[key] = name, weakref.ref(module, lambda _: names.pop(key, None))


def _running(frame: FrameType | None) -> Iterator[torch.nn.Module]:
    while frame is not None:
        if frame.f_code is private.MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
