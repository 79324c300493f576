"""Errors that reach the user, and the wording they share."""

import difflib
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

Member = TypeVar("Member", bound=StrEnum)
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate memory|bad_alloc|_ALLOC_FAILED|invalid buffer size: [\d.]+ Gi?B",
    re.IGNORECASE,
)
"""As allocators and runtimes say it. The last two are from CUDA's libraries and from MPS."""


class UsageError(ValueError):
    """The request cannot be run as given. The message names the cause."""


def unknown(kind: str, name: object, known: Iterable[str], hint: str = "") -> UsageError:
    """An error for a mistyped name, with the nearest known ones."""
    names = list(known)
    spellings: dict[str, str] = {full.rpartition(".")[2].lower(): full for full in names}
    spellings |= {full.lower(): full for full in names}
    close = difflib.get_close_matches(str(name).lower(), spellings, n=3, cutoff=0.65)
    near = list(dict.fromkeys(spellings[spelling] for spelling in close))
    advice = f"Did you mean {' or '.join(near)}?" if near else ""
    choices = hint or (f"Choose from: {', '.join(names)}." if names else "There are none.")
    return UsageError(" ".join(filter(None, [f"Unknown {kind} {name!r}.", advice, choices])))


def unusable_out(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"--out {folder} cannot be used as a folder: {error.strerror}.")


def member(enumeration: type[Member], name: object, kind: str) -> Member:
    try:
        return enumeration(str(name).strip().lower())
    except ValueError:
        raise unknown(kind, name, [item.value for item in enumeration]) from None


def summary(error: BaseException, limit: int = 240) -> str:
    """The type and first line of an exception."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__


def out_of_memory(error: BaseException | None) -> bool:
    """Whether the host or a device had no memory left, in this exception or in one that caused it."""
    if error is None:
        return False
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or bool(_NO_MEMORY.search(str(error))) or out_of_memory(error.__cause__)
