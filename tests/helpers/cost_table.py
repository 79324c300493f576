"""The page of cost formulas. Run this file with the path of the page to rewrite it."""

import sys
from pathlib import Path
from types import ModuleType

from opparity._profile.costs import FAMILIES
from opparity._profile.costs.model import MODELS, Model

_INTRODUCTION = """\
# Cost formulas

Look up what [the profiler](profile.md) counts for each ATen operator. `make docs` writes this page from the code.

```python
import opparity, torch

with opparity.profile() as p:
    torch.ones(2, 3) @ torch.ones(3, 4)
print(p.rows[-1].op, p.rows[-1].flops)    # aten::mm 48
```

- A multiply-add is 2 FLOPs. Any other arithmetic operation, comparison or elementary function (`exp`, `erf`, `sigmoid`)
  is 1, on integers too. Counts for products and convolutions are exact. The others count the textbook formula, not the
  instructions of a kernel, and a flag that only varies it (`approximate`, `beta`) does not change them.
- Bytes are the least traffic that the call needs: each input that it uses read once, and each result written once. An
  expanded axis is read once. Caches, workspaces, and what is saved only for the backward pass by fused attention,
  recurrent layers and norms are left out.
- An in-place form costs what the plain one does, unless it is listed.
- An operator that is not listed, or that has a sparse or nested operand, has null for both.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, *(_section(title, family) for title, family in FAMILIES.items())])


def _section(title: str, family: ModuleType) -> str:
    names: dict[str, list[str]] = {}
    for name, model in MODELS.items():
        if _module(model) == family.__name__:
            names.setdefault(model.text, []).append(f"`{name}`")
    rows = [f"| {' '.join(group)} | {text} |" for text, group in names.items()]
    return "\n".join(
        [f"## {title}", "", (family.__doc__ or "").strip(), "", "| Operators | FLOPs |", "|---|---|", *rows, ""]
    )


def _module(model: Model) -> str:
    return getattr(model.formula, "func", model.formula).__module__


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
