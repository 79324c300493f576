"""The table of the judge's rules in the docs. Run this file with the path of the page to rewrite it."""

import re
import sys
from pathlib import Path

from opparity._judge.rules import RULES

_TABLE = re.compile(r"(?<=written by `make docs`\. -->\n).*(?=<!-- End of the table)", re.DOTALL)


def rewritten(page):
    rows = [f"| `{name}` | {'Open' if rule.open else 'Inconclusive'} | {rule.text} |" for name, rule in RULES.items()]
    return _TABLE.sub("\n".join(["", "| Rule | Kind | Cause |", "|---|---|---|", *rows, "", ""]), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(rewritten(path.read_text(encoding="utf-8")), encoding="utf-8")
