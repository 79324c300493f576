"""Prints the project's dependencies, apart from PyTorch, pinned to their lower bounds."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
print(*(line.replace(">=", "==") for line in project["dependencies"] if not line.startswith("torch")))
