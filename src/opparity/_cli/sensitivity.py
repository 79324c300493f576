"""`opparity sensitivity`."""

import math
from typing import Annotated, Any

from typer import Argument, Option

from opparity._cli import options
from opparity._core.errors import UsageError
from opparity._core.settings import settings_from
from opparity._core.text import listed, percent, printable_lines
from opparity._report import json


def sensitivity(
    file: Annotated[str, Argument(metavar="FILE.py", help="Defines `fn`, the model in float32, and `make_inputs()`.")],
    dtype: Annotated[str, Option(metavar="D", help="bfloat16, float16, float8_e4m3fn or float8_e5m2.")] = "bfloat16",
    budget: Annotated[
        float | None, Option(metavar="E", help="Also list the modules to keep in float32 for this relative error.")
    ] = None,
    rows: Annotated[int, Option(metavar="N", min=1, help="How many modules to show.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Show which modules of a model cannot take a narrow dtype."""
    path, settings = options.existing_file(file), settings_from({"budget": budget})
    with options.own_stdout() as stdout:
        from opparity._locate.sensitivity import Sensitivity
        from opparity._pipeline.sources import Source

        subject = Source(file=path, limited=True).load(settings)
        if subject.binding:
            raise UsageError("sensitivity takes a PyTorch model, not a model file.")
        found = Sensitivity(subject, dtype)
        kept = None if budget is None else found.keep(budget)
        if as_json:
            table = [{name: _finite(value) for name, value in vars(row).items()} for row in found.rows]
            fields = {"dtype": str(found.dtype).removeprefix("torch."), "error": _finite(found.error), "rows": table}
            options.print_json({"version": json.VERSION, **fields, "keep": kept}, stdout)
            return
        print(found.table(rows), file=stdout)
        if budget is not None and kept is not None:
            names = listed([module or "the model itself" for module in kept]) or "nothing"
            print(printable_lines(f"For an error within {percent(budget)}, keep in float32: {names}."), file=stdout)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
