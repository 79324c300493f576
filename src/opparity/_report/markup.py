"""Markdown in which users' text stays text. It goes into code, where nothing is a link, a tag or a mention."""

import re
from collections.abc import Iterable, Sequence

from opparity._core.text import printable, printable_lines, shortened

LIMIT = 900_000
"""In bytes. GitHub drops a job summary that is over 1 MiB, and other commands may write to the same one."""
_LONGEST = 1000


def code(text: object) -> str:
    plain = shortened(printable(str(text)), _LONGEST).strip()
    ticks, pad = "`" * (_longest_run(plain) + 1), " " * ("`" in plain)
    return f"{ticks}{pad}{plain}{pad}{ticks}" if plain else ""


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{printable_lines(text).rstrip()}\n{fence}"


def lines(texts: Iterable[str]) -> str:
    return fenced("\n".join(shortened(printable(text), _LONGEST) for text in texts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """One piece for each row, so that a long table can be cut anywhere."""
    head = f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}"
    return [head, *(f"| {' | '.join(_in_cell(cell) for cell in row)} |" for row in rows)]


def within_limit(pieces: Iterable[str], rest: str, limit: int = LIMIT) -> str:
    """Pieces come most important first, and `rest` says where those that do not fit can be read."""
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece.encode()) + 1) > limit:
            kept.append(f"\nThe rest is left out, to fit a job summary. {rest}")
            break
        kept.append(piece)
    return "\n".join(kept).lstrip("\n") + "\n"


def _in_cell(cell: str) -> str:
    # Parsers disagree on whether a backslash before an escaped bar undoes the escape.
    return cell.replace("\\|", "\\ |").replace("|", "\\|")


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
