"""The one object that says how a run is made."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from opparity._core.errors import UsageError, member, unknown
from opparity._core.known import KnownFailure
from opparity._core.vocabulary import Check, Convention, Precision, Severity, Vary

DEFAULT_TIMEOUT = 60
"""In seconds, for one case in a worker."""
Reader = Callable[[str, Any], Any]
"""Takes a setting's name and its value, and returns the value as it is used."""
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_DURATION = 40
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|s|m|h|)\s*"


class Keywords(TypedDict, total=False):
    """The settings that every checking function takes."""

    target: str
    target_options: Mapping[str, Any] | None
    device: Any
    seed: int
    precision: str | None
    rtol: float | None
    atol: float | None
    budget: float | None
    fail_on: str
    engines: bool
    shrink: bool
    time_limit: float | None
    oracle_device: Any
    conventions: Iterable[str]
    refusals: Iterable[str]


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
    vary: frozenset[Vary] | None = None
    """For a subject with inputs of its own. None is its default: nothing, or all for a KernelBench problem."""
    huge: bool = False
    """Whether to add a case past 2^31 elements."""
    shrink: bool = True
    budget: float | None = None
    """The relative L2 error that each result of a lossy subject may have. It replaces the envelope."""
    time_limit: float | None = None
    """In seconds, for a function's run. The command's `--time` is a budget to spend instead."""
    oracle_device: str | None = None
    """Where the products and convolutions of the float64 reruns may run."""
    conventions: frozenset[Convention] = frozenset()
    refusals: tuple[str, ...] = ()
    """These two add to the target's own. A refusal is a pattern for the errors by which it declines a call."""
    coverage: bool = False
    """Whether to record the ATen overloads that the cases reach."""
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
    vary: bool | Iterable[str] | str | None = None,
    coverage: bool = False,
) -> Settings:
    """Validate what the user typed."""
    for name in keywords:
        if name not in Keywords.__annotations__:
            raise TypeError(str(unknown("setting", name, Keywords.__annotations__)))
    given = {"shrink": shrink, **keywords, "checks": checks, "dtypes": dtypes, "cases": cases, "huge": huge}
    given |= {"vary": vary, "coverage": coverage}
    if given.get("budget") is not None and (given.get("rtol"), given.get("atol")) != (None, None):
        raise UsageError("budget replaces the envelope, and so do rtol and atol. Give one or the other.")
    return Settings(**{name: READERS[name](name, value) for name, value in given.items() if value is not None})


def wrong(key: str, expected: str, value: Any) -> UsageError:
    shown = str(value).lower() if isinstance(value, bool) else repr(value) if isinstance(value, str) else str(value)
    quoted = isinstance(value, str) and re.fullmatch(r"(?i)true|false|[\d.e+-]+", value.strip())
    return UsageError(f"{key} must be {expected}, not {shown[:80]}.{' Leave out the quotes.' if quoted else ''}")


def whole(least: int) -> Reader:
    def read(key: str, value: Any) -> int:
        is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer() and value < 2**63)
        if isinstance(value, bool) or not is_whole or value < least:
            raise wrong(key, f"a whole number, {least} or more", value)
        return int(value)

    return read


def several(read: Reader, may_be_empty: bool = False) -> Reader:
    """One value stands for a list of one."""

    def each(key: str, value: Any) -> tuple[Any, ...]:
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else [value]
        if not items and not may_be_empty:
            raise UsageError(f"{key} is an empty list. Give it a value, or leave it out.")
        return tuple(dict.fromkeys(read(key, item) for item in items))

    return each


def seconds(text: str, option: str) -> float:
    """A duration as people type it."""
    plain = text.strip().lower()
    total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, plain[:_LONGEST_DURATION]))
    if len(plain) > _LONGEST_DURATION or total <= 0 or re.sub(_PART, "", plain):
        raise UsageError(f"{option} takes a positive duration such as 90, 90s, 5m or 1h30m, not {text!r}.")
    return total


def target_file(target: str) -> tuple[Path, str] | None:
    """The file and the class, if the target is named as `FILE.py:Class`."""
    if is_file_name(target):
        raise UsageError(f"A target in a file is named as FILE.py:Class, and {target!r} has no class.")
    file, _, name = target.rpartition(":")
    return (Path(file).expanduser().resolve(), name) if is_file_name(file) else None


def is_file_name(name: str) -> bool:
    return name.lower().endswith(".py")


def _tolerance(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e308:
        raise wrong(key, "a finite number, 0 or more", value)
    return float(value)


def _duration(key: str, value: Any) -> float:
    if isinstance(value, str):
        return seconds(value, key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e308:
        raise wrong(key, "a positive number of seconds", value)
    return float(value)


def _varied(key: str, value: Any) -> frozenset[Vary]:
    if isinstance(value, bool):
        return frozenset(Vary if value else ())
    return frozenset(several(lambda _, name: member(Vary, name, "thing to vary"), may_be_empty=True)(key, value))


def _convention(key: str, value: Any) -> Convention:
    return member(Convention, re.sub(r"[ -]", "_", str(value).strip()), "convention")


def _pattern(key: str, value: Any) -> str:
    try:
        if re.compile(value).search("") is None:
            return value
    except (re.error, TypeError):
        pass
    raise wrong(key, "regular expressions for parts of an error message", value)


def _mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong(key, "a mapping", value)
    return dict(value)


READERS: dict[str, Reader] = {
    "target": lambda key, value: str(value).strip(),
    "target_options": _mapping,
    **dict.fromkeys(("device", "oracle_device"), lambda key, value: str(value).strip().lower()),
    "seed": whole(0),
    "precision": lambda key, value: member(Precision, value, "precision"),
    "rtol": _tolerance,
    "atol": _tolerance,
    "budget": _tolerance,
    "fail_on": lambda key, value: member(Severity, value, "severity"),
    "checks": lambda key, value: frozenset(several(lambda _, check: member(Check, check, "check"))(key, value)),
    "dtypes": several(lambda key, value: str(value)),
    "cases": whole(1),
    "vary": _varied,
    "conventions": lambda key, value: frozenset(several(_convention, may_be_empty=True)(key, value)),
    "refusals": several(_pattern, may_be_empty=True),
    "time_limit": _duration,
    **dict.fromkeys(("engines", "huge", "shrink", "coverage"), lambda key, value: bool(value)),
}
