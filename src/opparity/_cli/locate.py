"""`opparity locate`, and the part of `opparity check` that starts from a workload."""

import contextlib
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from opparity._cli import options
from opparity._cli.common import Common, with_common_flags
from opparity._cli.request import Request
from opparity._core.errors import UsageError, summary
from opparity._core.result import Result
from opparity._core.settings import Settings

if TYPE_CHECKING:
    from opparity._cases.case import Case
    from opparity._engine.bench import Bench
    from opparity._engine.lanes import Lane


@with_common_flags
def locate(
    file: Annotated[str, Argument(metavar="FILE.py", help="Defines `fn`, the model, and `make_inputs()`.")],
    backward: Annotated[bool, Option("--backward", help="Cover the backward pass too.")] = False,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The limit for one step on the whole model.")] = "1800",
    shrink: Annotated[bool, Option("--shrink/--no-shrink", help="Shrink failures and name their triggers.")] = True,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where repros go. By default, a temporary folder.")] = None,
    as_json: options.Json = False,
    *,
    common: Common,
) -> None:
    """Find the operators, modules and lines that make a model's results wrong."""
    settings = common.settings(shrink=shrink)
    path, limit = options.existing_file(file), options.seconds(timeout, "--timeout")
    options.verify_folder(out)

    def work(bench: "Bench", lane: "Lane") -> Result:
        from opparity._engine.findings import ReproFolder
        from opparity._engine.sources import Source
        from opparity._locate import locating

        def say(stage: str) -> None:
            print(f"{stage}...", file=sys.stderr)

        return locating.locate(Source(file=path), bench, lane, ReproFolder(out), backward, say)

    raise _report(work, path.name, settings, common.imports, limit, as_json)


def check_workload(file: str, request: Request, out: Path | None, as_json: bool) -> Exit:
    settings, path = request.settings, options.existing_file(file)
    if request != replace(Request(), settings=settings, imports=request.imports, timeout=request.timeout):
        raise UsageError(
            "--from checks the calls that its file makes, so it takes no operator, --impl, --time or --shard."
        )
    if settings.huge:
        raise UsageError("--from keeps the shapes that its file uses, so it takes no --huge.")
    options.verify_folder(out)

    def work(bench: "Bench", lane: "Lane") -> Result:
        from opparity._engine import plan
        from opparity._engine.findings import ReproFolder
        from opparity._locate import harvesting

        plan.dtypes_named(settings.dtypes or ())
        return harvesting.check(_calls_of(path, settings.seed), bench, lane, ReproFolder(out))

    return _report(work, path.name, settings, request.imports, request.timeout, as_json)


def _report(
    work: Callable[["Bench", "Lane"], Result],
    name: str,
    settings: Settings,
    imports: Sequence[str],
    timeout: float,
    as_json: bool,
) -> Exit:
    """The target runs in a worker, so that a crash is a finding."""
    with options.own_stdout() as stdout:
        from opparity._engine import forkserver

        forkserver.start()

        from rich.console import Console

        from opparity._engine.bench import Bench
        from opparity._engine.isolation import WorkerLane
        from opparity._report import json
        from opparity._report.terminal import Terminal

        bench = Bench(settings, imports, timeout)
        with contextlib.closing(WorkerLane(bench)) as lane:
            result = work(bench, lane)
        errors = Console(stderr=True)
        terminal = Terminal(errors if as_json else Console(file=stdout), errors, endless=False)
        terminal.review({name: result.counts}, result)
        if as_json:
            options.print_json(json.of_result(result), stdout)
    return options.exit_with(result.status)


def _calls_of(path: Path, seed: int) -> list["Case"]:
    """A subject file gives the calls of `fn`. Any other file is run as a script."""
    import torch

    from opparity._engine.sources import Source, refuse_other_encodings
    from opparity._locate import harvesting

    refuse_other_encodings(path)
    collector = harvesting.Collector()
    torch.manual_seed(seed)
    try:
        if {"fn", "make_inputs"} <= set(compile(path.read_bytes(), path, "exec").co_names):
            harvesting.run_subject(Source(file=path).load(seed), collector)
        else:
            sys.argv, sys.path[:0] = [str(path)], [str(path.parent)]
            # The script may change the folder, in which `--out` and `--import` are looked for.
            with contextlib.chdir(Path.cwd()), collector.collecting():
                runpy.run_path(str(path), run_name="__main__")
    except UsageError:
        raise
    except SystemExit as stop:
        if stop.code:
            raise UsageError(f"{path} exited with {stop.code!r}, so its calls may be incomplete.") from None
    except Exception as error:
        raise UsageError(f"{path} raised {summary(error)}. Run it by itself to see where.") from None
    return collector.calls
