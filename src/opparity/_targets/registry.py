"""Finding a target by name."""

import importlib
import importlib.util
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import torch

from opparity._core.errors import UsageError, summary, unknown
from opparity._targets.base import Target


class _Entry(NamedTuple):
    path: str
    extra: str | None = None
    packages: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    """Packages that it computes with, which may be in another interpreter."""


_BUILT_IN = {
    "eager": _Entry("opparity._targets.eager:Eager"),
    "inductor": _Entry("opparity._targets.inductor:Inductor"),
    "inductor:freeze": _Entry("opparity._targets.freeze:Freeze"),
    "compile:BACKEND": _Entry("opparity._targets.compile:Compile"),
    "export": _Entry("opparity._targets.export:Export"),
    "onnxruntime": _Entry("opparity._targets.onnxruntime:OnnxRuntime", "onnxruntime", ("onnxruntime", "onnxscript")),
    "openvino": _Entry("opparity._targets.openvino:OpenVino", "openvino", ("openvino",)),
    "executorch": _Entry("opparity._targets.executorch:ExecuTorch", "executorch", ("executorch",)),
    "executorch:xnnpack": _Entry("opparity._targets.xnnpack:Xnnpack", "executorch", ("executorch",)),
    "jax": _Entry("opparity._targets.frameworks.jax:Jax", versions=("jax", "jaxlib")),
    "jax:jit": _Entry("opparity._targets.frameworks.jax:JaxJit", versions=("jax", "jaxlib")),
    "mlx": _Entry("opparity._targets.frameworks.mlx:Mlx", versions=("mlx",)),
    "oneflow": _Entry("opparity._targets.frameworks.oneflow:OneFlow", versions=("oneflow",)),
    "oneflow:graph": _Entry("opparity._targets.frameworks.oneflow:OneFlowGraph", versions=("oneflow",)),
    "dtensor:N": _Entry("opparity._targets.dtensor.target:Sharded", "dtensor", ("cloudpickle",)),
    "dtensor:RxC": _Entry("opparity._targets.dtensor.target:Sharded", "dtensor", ("cloudpickle",)),
}


def entries() -> dict[str, _Entry]:
    """By name. A variant in capitals stands for any text."""
    return {point.name: _Entry(point.value) for point in entry_points(group="opparity.targets")} | _BUILT_IN


def packages_of(name: str) -> tuple[str, ...]:
    """Those that a built-in target computes with."""
    entry = _BUILT_IN.get(name.lower().partition(":")[0], _Entry(""))
    return entry.packages + entry.versions


def target_class(name: str) -> type[Target]:
    known = _BUILT_IN if name in _BUILT_IN else entries()
    family, _, variant = name.partition(":")
    patterns = (
        key for key in known if variant and key.startswith(f"{family}:") and key.partition(":")[2][:1].isupper()
    )
    entry = known.get(name) or known.get(next(patterns, ""))
    if entry is None:
        raise unknown("target", name, known)
    missing = [package for package in entry.packages if importlib.util.find_spec(package) is None]
    if missing:
        install = f'pip install ".[{entry.extra}]"'
        raise UsageError(f"The {name} target needs {' and '.join(missing)}. In opparity's checkout, run: {install}")
    module, _, attribute = entry.path.partition(":")
    try:
        kind = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(f"The {name} target could not be loaded from {entry.path}: {summary(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        raise UsageError(f"The {name} target names {entry.path}, which is not a subclass of opparity.targets.Target.")
    return kind


def create(name: str, options: Mapping[str, Any], device: str) -> Target:
    family, colon, variant = name.partition(":")
    kind = target_class(family.lower() + colon + variant)
    return kind(variant, options, device)


def verify(device: str, dtype: torch.dtype = torch.float32) -> None:
    try:
        # A device's tensors may be wrappers that call themselves meta tensors.
        if not torch.equal((sent := torch.arange(3, dtype=dtype)).to(device).cpu(), sent):
            raise RuntimeError("values do not come back from it as they were sent")
    except Exception as error:
        hint = "An out-of-tree device must be loaded first; on the command line, with --import."
        raise UsageError(f"The device {device!r} cannot be used ({summary(error)}). {hint}") from None
