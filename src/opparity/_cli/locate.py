"""`opparity locate`, and the part of `opparity check` that starts from a workload."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from opparity._cli import options
from opparity._cli.common import Common, with_common_flags
from opparity._cli.running import ExecutionOptions, Invocation, Output, started
from opparity._core.errors import UsageError
from opparity._core.settings import seconds
from opparity._store import model

if TYPE_CHECKING:
    from opparity._locate.calls import Calls
    from opparity._locate.chart import Chart
    from opparity._pipeline.context import RunContext


@with_common_flags
def locate(
    file: Annotated[str, Argument(metavar="FILE.py", help="Defines `fn`, `make_inputs()` and perhaps `reference`.")],
    backward: Annotated[bool, Option("--backward", help="Cover the backward pass too.")] = False,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The limit for one step on the whole model.")] = "1800",
    shrink: Annotated[bool, Option("--shrink/--no-shrink", help="Shrink failures and name their triggers.")] = True,
    out: Annotated[Path | None, Option(metavar="DIR", help="For repros, and a record for `opparity report`.")] = None,
    as_json: options.Json = False,
    *,
    common: Common,
) -> None:
    """Find the operators, modules and lines that make a model's results wrong."""
    settings, path = common.settings(shrink=shrink), options.existing_file(file)
    asked = Invocation(settings=settings, imports=common.imports, timeout=seconds(timeout, "--timeout"))

    def suite(chart: "Chart | None", context: "RunContext") -> Sequence["Calls"]:
        from opparity._locate.suites import suites_for
        from opparity._pipeline.sources import Source
        from opparity._pipeline.user_files import load_file

        subject = context.subject(source := Source(file=path))
        names = getattr(load_file(path)[0], "names", None) if subject.user_reference else None
        return suites_for(
            source, subject, settings, backward, names, lambda s: print(f"{s}...", file=sys.stderr), chart
        )

    raise _run(suite, path, asked, out, as_json)


def check_workload(file: str, asked: Invocation, out: Path | None, as_json: bool) -> Exit:
    settings, path = asked.settings, options.existing_file(file)
    if asked != Invocation(settings=settings, imports=asked.imports, timeout=asked.timeout):
        raise UsageError(
            "--from checks the calls that its file makes, so it takes no operator, --impl, --time or --shard."
        )
    if settings.huge:
        raise UsageError("--from keeps the shapes that its file uses, so it takes no --huge.")

    def suite(chart: "Chart | None", context: "RunContext") -> Sequence["Calls"]:
        from opparity._locate.harvesting import Workload, calls_of_file

        return [Workload(calls_of_file(path, settings.seed), path.name, chart)]

    return _run(suite, path, asked, out, as_json)


def _run(
    make_suite: Callable[["Chart | None", "RunContext"], Sequence["Calls"]],
    path: Path,
    asked: Invocation,
    out: Path | None,
    as_json: bool,
) -> Exit:
    """The target runs in a worker, so that a crash is a finding."""
    # The user's code may change the working folder.
    out = out and out.expanduser().absolute()
    options.verify_folder(out)
    with started() as stdout:
        from opparity._cli.sweep import Command
        from opparity._locate.chart import Chart
        from opparity._pipeline.sources import Source
        from opparity._pipeline.suites import Suite
        from opparity._workers.file_bundle import digests

        output, chart = Output(stdout, as_json), Chart()
        command = Command(asked, ExecutionOptions(jobs=1), output.terminal, out)
        header = command.header([Suite(Source(file=path))], digests({path: path.read_bytes()}))
        result = command.run(make_suite(chart if out else None, command.pipeline.context))
        output.conclude(result)
        if out:
            scopes = {claim.finding.id: claim.scopes for _, claim in command.pipeline.totals.records() if claim.finding}
            try:
                model.write(out, header, result, chart.cells, chart.path, scopes)
            except OSError as error:
                print(f"opparity: {out / model.FILE} could not be written: {error.strerror}.", file=sys.stderr)
    return options.exit_with(result.status)
