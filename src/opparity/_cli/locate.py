"""`opparity locate`, and the part of `opparity check` that starts from a workload."""

import contextlib
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from opparity._cli import options
from opparity._cli.common import Common, with_common_flags
from opparity._cli.request import Request
from opparity._core.errors import UsageError, summary
from opparity._core.result import Result
from opparity._store import model

if TYPE_CHECKING:
    from opparity._cases.case import Case
    from opparity._locate.chart import Chart
    from opparity._pipeline.context import RunContext
    from opparity._pipeline.executors import Executor


@with_common_flags
def locate(
    file: Annotated[str, Argument(metavar="FILE.py", help="Defines `fn`, the model, and `make_inputs()`.")],
    backward: Annotated[bool, Option("--backward", help="Cover the backward pass too.")] = False,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The limit for one step on the whole model.")] = "1800",
    shrink: Annotated[bool, Option("--shrink/--no-shrink", help="Shrink failures and name their triggers.")] = True,
    out: Annotated[Path | None, Option(metavar="DIR", help="For repros, and a record for `opparity report`.")] = None,
    as_json: options.Json = False,
    *,
    common: Common,
) -> None:
    """Find the operators, modules and lines that make a model's results wrong."""
    settings = common.without_known_failures().settings(shrink=shrink)
    path, limit = options.existing_file(file), options.seconds(timeout, "--timeout")
    out = _folder(out)

    def work(context: "RunContext", executor: "Executor", chart: "Chart | None") -> Result:
        from opparity._locate import locating
        from opparity._pipeline.findings import ReproFolder
        from opparity._pipeline.sources import Source

        def say(stage: str) -> None:
            print(f"{stage}...", file=sys.stderr)

        return locating.locate(Source(file=path), context, executor, ReproFolder(out), backward, say, chart)

    raise _report(work, path, Request(settings=settings, imports=common.imports, timeout=limit), out, as_json)


def check_workload(file: str, request: Request, out: Path | None, as_json: bool) -> Exit:
    settings, path = request.settings, options.existing_file(file)
    if request != replace(Request(), settings=settings, imports=request.imports, timeout=request.timeout):
        raise UsageError(
            "--from checks the calls that its file makes, so it takes no operator, --impl, --time or --shard."
        )
    if settings.huge:
        raise UsageError("--from keeps the shapes that its file uses, so it takes no --huge.")
    out = _folder(out)

    def work(context: "RunContext", executor: "Executor", chart: "Chart | None") -> Result:
        from opparity._locate import harvesting
        from opparity._pipeline import plan
        from opparity._pipeline.findings import ReproFolder

        plan.dtypes_named(settings.dtypes or ())
        return harvesting.check(_calls_of(path, settings.seed), context, executor, ReproFolder(out), chart)

    return _report(work, path, request, out, as_json)


def _folder(out: Path | None) -> Path | None:
    out = out and out.expanduser()
    options.verify_folder(out)
    return out


def _report(
    work: Callable[["RunContext", "Executor", "Chart | None"], Result],
    path: Path,
    request: Request,
    out: Path | None,
    as_json: bool,
) -> Exit:
    """The target runs in a worker, so that a crash is a finding."""
    with options.own_stdout() as stdout:
        from opparity._workers import forkserver

        forkserver.start_for_command()

        from opparity._cli import sweep
        from opparity._locate.chart import Chart
        from opparity._pipeline.context import RunContext
        from opparity._pipeline.isolation import SubprocessExecutor
        from opparity._pipeline.sources import Source
        from opparity._report import json
        from opparity._report.terminal import Terminal

        context, chart = RunContext(request.settings, request.imports, request.timeout), Chart()
        header = sweep.header_of(request, [Source(file=path)], {path: path.read_bytes()}, context)
        with contextlib.closing(SubprocessExecutor(context)) as executor:
            result = work(context, executor, chart if out else None)
        Terminal(stdout, as_json).review({path.name: result.counts}, result)
        if as_json:
            options.print_json(json.of_result(result), stdout)
        if out:
            try:
                model.write(out, header, result, chart.cells, chart.path)
            except OSError as error:
                print(f"opparity: {out / model.FILE} could not be written: {error.strerror}.", file=sys.stderr)
    return options.exit_with(result.status)


def _calls_of(path: Path, seed: int) -> list["Case"]:
    """A subject file gives the calls of `fn`. Any other file is run as a script."""
    import torch

    from opparity._locate import harvesting
    from opparity._pipeline.sources import Source
    from opparity._pipeline.user_files import refuse_other_encodings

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
