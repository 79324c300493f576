"""The one object that says how a run is made."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from opparity._core.errors import UsageError, member, unknown
from opparity._core.known import KnownFailure
from opparity._core.vocabulary import Check, Precision, Severity

DEFAULT_TIMEOUT = 60
"""In seconds, for one case in a worker."""


class Keywords(TypedDict, total=False):
    """The settings that every checking function takes."""

    target: str
    target_options: Mapping[str, Any] | None
    device: Any
    seed: int
    precision: str | None
    rtol: float | None
    atol: float | None
    fail_on: str
    engines: bool


@dataclass(frozen=True)
class Settings:
    target: str = "eager"
    target_options: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    seed: int = 0
    precision: Precision | None = None
    rtol: float | None = None
    atol: float | None = None
    fail_on: Severity = Severity.IMPRECISE
    engines: bool = True
    """Whether the subject may use oneDNN and cuDNN."""
    checks: frozenset[Check] | None = None
    """The checks asked for by name. None means all that apply."""
    dtypes: tuple[str, ...] | None = None
    cases: int | None = None
    huge: bool = False
    """Whether to add a case past 2^31 elements."""
    shrink: bool = True
    known: tuple[KnownFailure, ...] = ()
    """Those for this target and device, at the versions that are installed."""
    fail_on_stale: bool = False
    origin: str = field(default="", compare=False)
    """A note that names the settings file. A run folder keeps it among its notes, since shards may differ in it."""


def settings_from(
    keywords: Mapping[str, Any],
    *,
    checks: Iterable[str] | str | None = None,
    dtypes: Iterable[Any] | Any = None,
    cases: int | None = None,
    huge: bool = False,
    shrink: bool = True,
) -> Settings:
    """Validate what the user typed."""
    for name in keywords:
        if name not in Keywords.__annotations__:
            raise TypeError(str(unknown("setting", name, Keywords.__annotations__)))
    given = {name: value for name, value in keywords.items() if value is not None}
    if not isinstance(given.get("target_options", {}), Mapping):
        raise UsageError(f"target_options must be a mapping, not {given['target_options']!r}.")
    return Settings(
        target=str(given.get("target", "eager")).strip(),
        target_options=dict(given.get("target_options", {})),
        device=str(given.get("device", "cpu")).strip().lower(),
        seed=_whole("seed", given.get("seed", 0), least=0),
        precision=member(Precision, given["precision"], "precision") if "precision" in given else None,
        rtol=_tolerance("rtol", given.get("rtol")),
        atol=_tolerance("atol", given.get("atol")),
        fail_on=member(Severity, given.get("fail_on", "imprecise"), "severity"),
        engines=bool(given.get("engines", True)),
        checks=None if checks is None else frozenset(member(Check, c, "check") for c in _several("checks", checks)),
        dtypes=None if dtypes is None else tuple(str(dtype) for dtype in _several("dtypes", dtypes)),
        cases=None if cases is None else _whole("cases", cases, least=1),
        huge=bool(huge),
        shrink=shrink,
    )


def _several(name: str, value: Any) -> list[Any]:
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not items:
        raise UsageError(f"{name} is empty, so nothing would be checked. Leave it out to use all that apply.")
    return items


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _tolerance(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UsageError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)
