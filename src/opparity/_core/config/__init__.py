"""The settings file: `opparity.toml`, or `[tool.opparity]` in `pyproject.toml`."""
