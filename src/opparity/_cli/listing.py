"""`opparity ops` and `opparity targets`."""

from typing import Annotated, Any

from typer import Argument

from opparity._cli import options
from opparity._core.config.loading import Config
from opparity._core.errors import UsageError
from opparity._report.json import VERSION


def ops(
    patterns: Annotated[list[str] | None, Argument(metavar="[OP | GLOB | @FAMILY]...", help="By default, all.")] = None,
    imports: options.Imports = None,
    as_json: options.Json = False,
) -> None:
    """List the operators that opparity can generate inputs for."""
    with options.own_stdout() as stdout:
        from opparity._catalog import lookup
        from opparity._pipeline.user_files import import_extension

        for name in Config().imports(imports or ()):
            import_extension(name)
        entries = dict.fromkeys(entry for pattern in patterns or ["*"] for entry in lookup.select(pattern))
        rows = [{"name": entry.name, "family": entry.family, "source": entry.source} for entry in entries]
        if as_json:
            options.print_json({"version": VERSION, "ops": rows}, stdout)
            return
        width = max(len(entry.name) for entry in entries)
        for entry in entries:
            print(f"{entry.name:{width}}  @{entry.family:15} {entry.source}", file=stdout)


def targets(as_json: options.Json = False) -> None:
    """List the targets, their options, and what each one still needs."""
    with options.own_stdout() as stdout:
        rows = _target_rows()
        if as_json:
            options.print_json({"version": VERSION, "targets": rows}, stdout)
            return
        for row in rows:
            print(f"{row['name']:20}{row['summary']}", file=stdout)
            if row["options"]:
                print(f"{'':20}options: {', '.join(f'{k}={v}' for k, v in row['options'].items())}", file=stdout)


def _target_rows() -> list[dict[str, Any]]:
    from opparity._targets import registry

    rows = []
    for name in registry.entries():
        try:
            kind = registry.target_class(name)
            rows.append({"name": name, "available": True, "summary": kind.summary, "options": dict(kind.defaults)})
        except UsageError as error:
            rows.append({"name": name, "available": False, "summary": str(error), "options": {}})
    return rows
