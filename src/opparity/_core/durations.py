"""Durations as people type them."""

import re

from opparity._core.errors import UsageError

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST = 40
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|s|m|h|)\s*"


def seconds(text: str, option: str) -> float:
    plain = text.strip().lower()
    total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, plain[:_LONGEST]))
    if len(plain) > _LONGEST or total <= 0 or re.sub(_PART, "", plain):
        raise UsageError(f"{option} takes a positive duration such as 90, 90s, 5m or 1h30m, not {text!r}.")
    return total
