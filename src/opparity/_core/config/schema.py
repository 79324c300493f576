"""The keys of the settings file, and what each may hold."""

import difflib
import json
import re
import unicodedata
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from opparity._core import dtypes
from opparity._core.errors import UsageError, member, unknown
from opparity._core.known import DEATHS, NO_DTYPE, TRAITS, KnownFailure
from opparity._core.settings import READERS, Reader, seconds, several, whole, wrong
from opparity._core.vocabulary import Check, Precision, Severity

VERSION = 1


def settings_of(table: Any) -> dict[str, Any]:
    table = _keyed("the settings", table)
    # First, since a newer format may have keys that this one lacks.
    if (version := whole(1)("version", table.get("version", VERSION))) > VERSION:
        raise UsageError(f"It has format version {version}, and this opparity reads {VERSION}. Upgrade opparity.")
    return _read(table, _SETTINGS, dict.fromkeys(_ENTRY, "It is a key of a [[known]] entry."))


def _read(table: dict[str, Any], readers: Mapping[str, Reader], misplaced: Mapping[str, str]) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            hint = f"Did you mean {_MEANT[key]}?" if _MEANT.get(key) in readers else ""
            error = unknown("key", key, readers, hint)
            raise UsageError(f"{error} {misplaced[key]}") if key in misplaced else error
    return {key: readers[key](key, value) for key, value in table.items()}


def _keyed(what: str, table: Any) -> dict[str, Any]:
    """Keys may be in any letter case, and have hyphens as the flags do."""
    if not isinstance(table, dict):
        raise wrong(what, "a table", table)
    spellings: dict[str, str] = {}
    for key in table:
        if (first := spellings.setdefault(key.strip().lower().replace("-", "_"), key)) != key:
            raise UsageError(f"{first} and {key} are the same key. Keep one.")
    return {plain: table[key] for plain, key in spellings.items()}


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise wrong(key, "some text in quotes", value)
    return value.strip()


def _lower(key: str, value: Any) -> str:
    return _text(key, value).lower()


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(key, "true or false", value)
    return value


def _duration(key: str, value: Any) -> float:
    return seconds(str(value), key)


def _one_of(kind: type[StrEnum]) -> Reader:
    return lambda key, value: member(kind, _text(key, value), kind.__name__.lower())


def _dtype(key: str, value: Any) -> str:
    return NO_DTYPE if key == "dtype" and _lower(key, value) == NO_DTYPE else dtypes.named(_text(key, value))


def _options(key: str, value: Any) -> dict[str, Any]:
    """A run folder must be able to keep them, as JSON."""
    if not isinstance(value, dict):
        raise wrong(key, "a table such as { dynamic = true }", value)
    for name, item in value.items():
        try:
            json.dumps(item, allow_nan=False)
        except (TypeError, ValueError):
            raise wrong(f"{key}.{name}", "text, a finite number, true, false, a list or a table", item) from None
    return value


def _operator(key: str, value: Any) -> str:
    name = _text(key, value)
    if name.startswith("@"):
        raise UsageError(f"{key} takes names and globs, not a family such as {name}. List its operators.")
    return name if name.endswith(".py") else re.sub(r"^F\.", "nn.functional.", name.removeprefix("torch."))


def _symptom(key: str, value: Any) -> str:
    """Only the name of an exception has capitals."""
    first, *rest = _text(key, value).split()
    if first.lower() == "raises" and rest:
        return " ".join(["raises", *rest])
    symptom = " ".join([first, *rest]).lower()
    meant = _DEATHS_MEANT.get(symptom) or next(iter(difflib.get_close_matches(symptom, DEATHS, cutoff=0.8)), symptom)
    if meant != symptom:
        raise UsageError(f"Unknown {key} {value!r}. Did you mean {meant}?")
    if not symptom.isascii() or symptom == "raises":
        raise wrong(key, 'one that `opparity known` writes, such as "output value" or "raises *"', value)
    return symptom


def _target(key: str, value: Any) -> str:
    """It may be one that is not installed here, so only its form can be checked."""
    if not re.fullmatch(r"(?a)[\w.*?!\[\]-]+(:.+)?", name := _lower(key, value)) or name.endswith("."):
        raise wrong(key, 'the name of a target, such as "inductor", or a glob', value)
    return name


def _trait(key: str, value: Any) -> str:
    trait = _text(key, value).replace("\xa0", " ")
    if re.fullmatch(r"(?s)calls .+|invalid: .+", trait):
        return trait
    if keyword := re.fullmatch(r"(?s)([^=]+?)\s*=\s*(.*)", trait):
        name, given = keyword.groups()
        return f"{name}={given.capitalize() if given.lower() in ('true', 'false') else given}"
    if trait.lower() not in TRAITS:
        raise unknown("condition", trait, [*TRAITS, "KEYWORD=VALUE", "calls OPERATOR"])
    return trait.lower()


def _requirement(key: str, value: Any) -> str:
    """A range without a package is torch's."""
    from packaging.requirements import InvalidRequirement, Requirement

    text = _text(key, value)
    try:
        parsed = Requirement(f"torch{text}" if text[0] in "<>=!~" else text)
        if parsed.specifier and not (parsed.marker or parsed.extras):
            return f"{parsed.name.lower()}{parsed.specifier}"
    except InvalidRequirement:
        pass
    raise UsageError(f'{key} takes a package and a range, such as "torch>=2.13,<2.15", not {text!r}.')


def _entries(key: str, value: Any) -> tuple[KnownFailure, ...]:
    if not isinstance(value, list):
        raise UsageError(f"{key} must be a list of tables: start each entry with [[{key}]], in double brackets.")
    return tuple(_entry(number, table) for number, table in enumerate(value, 1))


def _entry(number: int, table: Any) -> KnownFailure:
    name = f" ({table['op']})" if isinstance(table, dict) and isinstance(table.get("op"), str) else ""
    try:
        above = "A setting of the whole run goes above the first [[known]]."
        fields = _read(_keyed("it", table), _ENTRY, dict.fromkeys(_SETTINGS, above))
        for key, purpose in _REQUIRED.items():
            if key not in fields:
                raise UsageError(f"It needs {key}, {purpose}.")
    except UsageError as error:
        raise UsageError(f"Known failure {number}{name}: {error}") from None
    return KnownFailure(**fields)


_SETTINGS: dict[str, Reader] = {
    "version": whole(1),
    "target": _text,
    "target_options": _options,
    "device": _lower,
    "oracle_device": _lower,
    **{key: READERS[key] for key in ("seed", "rtol", "atol", "cases", "vary", "budget", "conventions", "refusals")},
    "precision": _one_of(Precision),
    "fail_on": _one_of(Severity),
    "fail_on_stale": _switch,
    "engines": _switch,
    "imports": several(_text, may_be_empty=True),
    "ops": several(_text),
    "checks": several(_one_of(Check)),
    "dtypes": several(_dtype),
    "shrink": _switch,
    "time": _duration,
    "timeout": _duration,
    "jobs": whole(1),
    "known": _entries,
}
_ENTRY: dict[str, Reader] = {
    "op": several(_operator),
    "target": several(_target),
    "device": several(_lower),
    "check": several(_one_of(Check)),
    "dtype": several(_dtype),
    "symptom": several(_symptom),
    "severity": _one_of(Severity),
    "when": several(_trait, may_be_empty=True),
    "min_elements": whole(0),
    "versions": several(_requirement),
    "reason": lambda key, value: unicodedata.normalize("NFC", " ".join(_text(key, value).split())),
}
ENTRY_KEYS = tuple(_ENTRY)
_REQUIRED = {
    "op": "the operator that fails",
    "target": 'the target that it fails on, or "*" for all',
    "reason": "to say why the failure is accepted",
}
_DEATHS_MEANT = {"segfault": "crash", "abort": "crash", "hang": "timeout", "hangs": "timeout"}
_MEANT = {"operator": "op", "ops": "op", "operators": "ops", "subjects": "ops", "torch": "versions"}
_MEANT |= {"known_failures": "known", "xfail": "known", "backend": "target", "why": "reason", "trigger": "when"}
