"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def abridged(names: Sequence[str], most: int = 12, advice: str = "") -> str:
    """`advice` says where to find those that are left out."""
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more" + f" ({advice})" * bool(advice)
