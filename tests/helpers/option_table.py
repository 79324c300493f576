"""Writes the page of the commands' options from their definitions: python option_table.py docs/options.md"""

import collections
import sys
from pathlib import Path

import typer.main

from opparity._cli.main import app

HEAD = """# Options

Look up any option of the `opparity` command here, or list those of one subcommand:

```sh
opparity check --help
```

`make docs` writes this page from the code.

| Option | Commands | Meaning |
|---|---|---|
"""


def page():
    users = collections.defaultdict(list)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                users["`, `".join([*option.opts, *option.secondary_opts]), option.help].append(name)
    rows = ((f"`{flags}`", ", ".join(names), text.replace("|", "\\|")) for (flags, text), names in users.items())
    return HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
