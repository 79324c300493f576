"""Does this kernel, device, compiler or exporter compute what PyTorch computes?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opparity._core.errors import UsageError
from opparity._core.result import Finding, Result
from opparity._core.vocabulary import Check, Severity, Status

if TYPE_CHECKING:
    from opparity._api import assert_parity, check, check_op, harvest, locate, sensitivity
    from opparity._profile.live.annotation import annotate
    from opparity._profile.live.recording import profile

__all__ = ["Check", "Finding", "Result", "Severity", "Status", "UsageError", "assert_parity", "check", "check_op"]
__all__ += ["annotate", "harvest", "locate", "profile", "sensitivity"]
_HOMES = {"annotate": "_profile.live.annotation", "profile": "_profile.live.recording"}


def __getattr__(name: str) -> Any:
    # The functions import torch, which `opparity --help` must not wait for.
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in __all__:
        return getattr(import_module(f"opparity.{_HOMES.get(name, '_api')}"), name)
    raise AttributeError(f"module 'opparity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
