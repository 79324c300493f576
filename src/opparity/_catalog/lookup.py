"""Finding operators by name, callable, glob or family."""

import fnmatch
import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opparity import _torch_private as private
from opparity._catalog import families, kernels, opinfo, overloads, written
from opparity._catalog.op import REGISTRY, USER, Op, canonical_name, exists, resolve
from opparity._core.errors import UsageError, unknown

_LIST_HINT = "`opparity ops` lists them all."
_EXTRA_HINT = 'The operators that come from OpInfo need an extra: pip install ".[opinfo]".'


def _import_all(package: ModuleType) -> None:
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


@functools.cache
def _load_families() -> None:
    _import_all(families)
    # Some operators are newer than this release of PyTorch, or have been removed from it.
    for entry in [entry for entry in REGISTRY.values() if type(entry) is Op and entry.family != USER]:
        if entry.fn is None and not exists(entry.name):
            del REGISTRY[entry.name]


def native() -> dict[str, Op]:
    _load_families()
    return REGISTRY


@functools.cache
def written_overloads() -> dict[str, Op]:
    """The ATen overloads that have a generator of their own."""
    _import_all(kernels)
    return written.REGISTRY


def everything() -> dict[str, Op]:
    """With the operators that only OpInfo has, which takes seconds to import."""
    bridged = {name: opinfo.entry(name) for name in opinfo.variants() if name not in native()}
    swept = (name for name, recipe in overloads.recipes().items() if recipe.swept)
    aten = {name: entry for name in sorted({*swept, *written_overloads()}) if (entry := _of_overload(name))}
    return dict(sorted((bridged | native()).items())) | aten


def _overload_names() -> list[str]:
    return sorted({*overloads.recipes(), *written_overloads()})


@functools.cache
def _of_overload(name: str) -> Op | None:
    """None if this release of PyTorch lacks the overload, or its entry needs the extra."""
    if name in written_overloads():
        return written_overloads()[name]
    recipe = overloads.recipes()[name]
    if overloads.overload(name) is None or not (recipe.entry in native() or recipe.entry in opinfo.variants()):
        return None
    return overloads.entry(name, find(recipe.entry), recipe.donor)


def _overload(given: str) -> Op:
    name = given.replace("::", ".")
    name = name if name.count(".") > 1 else f"{name}.default"
    names = _overload_names()
    if name in names and (entry := _of_overload(name)):
        return entry
    if name.count(".") == 2 and overloads.overload(name) is not None and name not in names:
        raise UsageError(f"opparity has no calls for {name}. Give it inputs of your own, with check or a subject file.")
    if others := [other for other in names if other.split(".")[:2] == name.split(".")[:2] and other != name]:
        raise UsageError(_hint(f"Name one of its overloads in place of {given}: {', '.join(others)}."))
    raise unknown("operator", given, names, _hint("An overload is named as aten.add.Tensor."))


def find(op: str | Callable[..., Any]) -> Op:
    if not isinstance(op, str):
        return _by_callable(op)
    if entry := native().get(canonical_name(op)):
        return entry
    name = canonical_name(op).removeprefix("ops.")
    # OpInfo has a few entries that are spelled as overloads.
    if name.startswith(("aten.", "aten::")) and not (op.startswith(("ops.", "torch.ops.")) and _in_opinfo(op)):
        return _overload(name)
    name = opinfo.catalog_name(op)
    if name in native():
        return native()[name]
    if name in opinfo.variants():
        return opinfo.entry(name)
    raise unknown("operator", op, native() | opinfo.variants(), _hint(_LIST_HINT))


def _in_opinfo(name: str) -> bool:
    return opinfo.catalog_name(name) in opinfo.variants()


def select(pattern: str) -> list[Op]:
    """The operators that a name, a glob or an `@family` stands for."""
    if pattern.startswith("@"):
        family = pattern[1:].lower()
        chosen = [entry for entry in native().values() if entry.family == family]
        if family == opinfo.FAMILY and not opinfo.available():
            raise UsageError(_EXTRA_HINT)
        if family in (opinfo.FAMILY, overloads.FAMILY):
            chosen = [entry for entry in everything().values() if entry.family == family]
        if not chosen:
            known = {opinfo.FAMILY, overloads.FAMILY, *(entry.family for entry in native().values())}
            raise unknown("family", pattern, sorted(f"@{name}" for name in known))
        return sorted(chosen, key=lambda entry: entry.name)
    if not set(pattern) & set("*?["):
        return [find(pattern)]
    chosen = [entry for name, entry in everything().items() if fnmatch.fnmatchcase(name, canonical_name(pattern))]
    if pattern.startswith("aten."):
        chosen = [entry for name in fnmatch.filter(_overload_names(), pattern) if (entry := _of_overload(name))]
    if not chosen:
        raise UsageError(f"No operator matches {pattern!r}. {_hint(_LIST_HINT)}")
    return chosen


def function_named(name: str) -> Callable[..., Any]:
    """What a step of a program calls: a catalog entry, or anything else below `torch`."""
    entry = native().get(name)
    return entry.function if entry else resolve(name)


def _by_callable(function: Callable[..., Any]) -> Op:
    if not callable(function):
        raise UsageError(f"The operator must be a callable or its name, not {function!r}.")
    if private.is_operator(function) and str(function).startswith("aten."):
        return _overload(str(function))
    for entries in (native, everything):
        # Some functions go by two names, such as torch.conv2d and F.conv2d. The longer is the documented one.
        found = [entry for entry in entries().values() if (entry.impl or entry.function) is function]
        if found:
            return max(found, key=lambda entry: (entry.family == USER, len(entry.name)))
    name = getattr(function, "__name__", repr(function))
    hint = "Use opparity.check with your own inputs, or declare a generator with opparity.catalog."
    raise unknown("operator", name, everything(), _hint(hint))


def _hint(advice: str) -> str:
    return advice if opinfo.available() else f"{advice} {_EXTRA_HINT}"
