"""The operator table in the docs. `python -m` this module with `opparity ops --json` on stdin to rewrite a page."""

import itertools
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

_MARK = "<!-- The rest of this page is written by `make docs`. -->\n"


def render(rows: Iterable[Mapping[str, str]]) -> str:
    ordered = sorted((row["family"], row["name"].replace("nn.functional.", "F.")) for row in rows)
    lines = ["| Family | Count | Operators |", "|---|---|---|"]
    for family, members in itertools.groupby(ordered, key=lambda pair: pair[0]):
        names = [f"`{name}`" for _, name in members]
        lines.append(f"| `@{family}` | {len(names)} | {' '.join(names)} |")
    return "\n".join(lines) + "\n"


def main(page: Path) -> None:
    rows = json.load(sys.stdin)["ops"]
    native, bridged = ([row for row in rows if row["source"] == source] for source in ("native", "opinfo"))
    generated = f"\n## Native\n\n{render(native)}\n## Through OpInfo\n\n{render(bridged)}"
    page.write_text(page.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK + generated, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
