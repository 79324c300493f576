"""Numbers, names and lists for reading, and columns of them."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

UNKNOWN = "-"
_NARROWEST = 8
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def abridged(names: Sequence[str], most: int = 12, advice: str = "") -> str:
    """`advice` says where to find those that are left out."""
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more" + (f" ({advice})" if advice else "")


def amount(value: float | None, unit: str = "") -> str:
    """Three digits and a decimal prefix."""
    if value is None:
        return UNKNOWN
    steps = 0
    while value >= 999.5 and steps < len(_PREFIXES) - 1:
        value, steps = value / 1000, steps + 1
    return f"{value:.3g} {_PREFIXES[steps]}{unit}".rstrip()


def duration(ns: float | None) -> str:
    if ns is None:
        return UNKNOWN
    for unit in ("ns", "us", "ms"):
        if ns < 999.5:
            return f"{ns:.3g} {unit}"
        ns /= 1000
    return f"{ns:.3g} s" if ns < 999.5 else f"{ns:.0f} s"


def share(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def percent(error: float) -> str:
    """A relative error, to two or three digits."""
    return (
        f"{error:.2g}"
        if 0 < error < 1e-4 or error > 10
        else f"{100 * error:.3g}%"
        if error > 0.1
        else f"{100 * error:.2g}%"
    )


def printable(text: str) -> str:
    """Names come from traces, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def columns(header: Sequence[str], body: Iterable[Sequence[str]], numeric: Sequence[bool], width: int | None) -> str:
    """Numbers are never cut. The widest text gives way until the lines fit, or each is down to a few characters."""
    lines = [header, *([printable(cell) for cell in line] for line in body)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = [place for place, number in enumerate(numeric) if not number]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - width if width and texts else 0):
        widest = max(texts, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST
    return "\n".join("  ".join(map(_cell, line, widths, numeric)).rstrip() for line in lines)


def _cell(text: str, width: int, numeric: bool) -> str:
    return text.rjust(width) if numeric else shortened(text, width).ljust(width)


def shortened(text: str, width: int) -> str:
    """Both ends are kept: operators differ at the start, and modules and files at the end."""
    if len(text) <= width:
        return text
    head = (width - 2) // 2
    return f"{text[:head]}..{text[head + 2 - width :]}"


def as_csv(header: Sequence[str], body: Iterable[Sequence[Any]]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in line] for line in body)
    return out.getvalue().removesuffix("\n")


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
