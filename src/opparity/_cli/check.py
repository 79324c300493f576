"""`opparity check`."""

import sys
import time as clock
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from opparity._cli import locate, options
from opparity._cli.common import Common, with_common_flags
from opparity._cli.running import ExecutionOptions, Invocation, Output, run_folder, started
from opparity._core.errors import UsageError
from opparity._core.settings import seconds


@with_common_flags
def check(
    subjects: Annotated[
        list[str] | None,
        Argument(metavar="[OP | GLOB | @FAMILY | FILE.py]...", help="What to check. By default, the whole catalog."),
    ] = None,
    impl: Annotated[
        str | None,
        Option(
            metavar="FILE.py[:NAME]", help="Your version of the operator, or the solution of a KernelBench problem."
        ),
    ] = None,
    vary: Annotated[
        bool | None, Option("--vary/--no-vary", help="Make other calls from a subject file's, and try transforms.")
    ] = None,
    vary_only: Annotated[
        list[str] | None, Option(metavar="WHAT", help="Vary just these: sizes, values, scalars, parameters or calls.")
    ] = None,
    workload: Annotated[
        str | None, Option("--from", metavar="FILE.py", help="Run this script, and check just the calls that it makes.")
    ] = None,
    checks: Annotated[
        list[str] | None,
        Option(
            "--check",
            metavar="C",
            help="forward, gradient, layout, mutation, errors, rng, repeat, jvp, vmap, autocast or registration. "
            "By default, all that apply.",
        ),
    ] = None,
    dtypes: Annotated[list[str] | None, Option("--dtype", metavar="D", help="Generate only these dtypes.")] = None,
    cases: Annotated[int | None, Option(metavar="N", help="Cases for each operator.")] = None,
    huge: Annotated[bool, Option("--huge", help="Add a case past 2^31 elements. Needs 10 to 25 GB a worker.")] = False,
    time: Annotated[str | None, Option(metavar="60s", help="Search for this long, spread over the operators.")] = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    shrink: Annotated[
        bool | None, Option("--shrink/--no-shrink", help="Shrink failures and name their triggers (the default).")
    ] = None,
    bench: Annotated[bool, Option("--bench", help="Also time each subject that passes, beside its reference.")] = False,
    coverage: Annotated[bool, Option("--coverage", help="Say which ATen overloads the cases reach.")] = False,
    out: options.RunOut = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run in --out.")] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Check the I-th of N shares of the operators.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    as_json: options.Json = False,
    *,
    common: Common,
) -> None:
    """Check operators on generated inputs, or subject files on their own inputs."""
    began = clock.monotonic()

    def requested(common: Common) -> Invocation:
        # The file's operators and time are for a sweep, and `--from` brings calls of its own.
        values, sweeps = common.file.values, workload is None
        own: dict[str, Any] = {
            "checks": options.listed(checks),
            "dtypes": options.listed(dtypes),
            "cases": cases,
            "shrink": shrink,
        }
        own["vary"] = options.listed(vary_only) or vary
        return Invocation(
            tuple(subjects or (common.file.ops if sweeps else ())),
            impl,
            common.settings(huge=huge, coverage=coverage, **own),
            common.imports,
            common.timeout(timeout),
            seconds(time, "--time") if time is not None else values.get("time") if sweeps else None,
            options.shard(shard),
        )

    # `--resume` alone goes by the run folder, whatever the settings file has become since.
    alone = resume and common.config is None and requested(replace(common, no_config=True)) == Invocation()
    asked = Invocation() if alone else requested(common)
    jobs = jobs if alone or scheduler else jobs or common.file.values.get("jobs")
    if bench and (scheduler or workload):
        raise UsageError("--bench times operators and subject files on this machine: no --scheduler or --from.")
    if workload is not None:
        if resume or scheduler:
            raise UsageError(
                "--from runs on this machine and keeps no run folder, so it takes no --resume or --scheduler."
            )
        if vary or vary_only:
            raise UsageError("--from keeps the calls that its file makes, so it takes no --vary.")
        raise locate.check_workload(workload, asked, out, as_json)
    if resume and out is None:
        raise UsageError("--resume needs --out DIR, the folder of the run to continue.")

    advice = f" The results so far are kept; continue with: opparity check --out {out} --resume" if out else ""
    with run_folder(out, resume) as store:
        if store and alone:
            if store.earlier is None:
                raise UsageError(f"{out} holds no run to resume.")
            asked = Invocation.of(store.earlier)
        with started(advice, local=scheduler is None) as stdout:
            from opparity._cli.sweep import Command
            from opparity._report import overloads, pairs, timings
            from opparity._torch_private import aten_overloads

            output = Output(stdout, as_json, endless=asked.time is not None and asked.settings.cases is None)
            with output.terminal:
                command = Command(asked, ExecutionOptions(jobs, scheduler, store, began), output.terminal)
                result = command.run(suites := command.suites())
                result, times = command.timed(suites, result) if bench else (result, [])
            more: dict[str, Any] = {"bench": timings.as_json(times)} if bench else {}
            tables = [timings.table(times)] if bench else []
            if any(suite.source.solution for suite in suites):
                graded = command.pipeline.totals.by_subject(asked.settings)
                more["pairs"], tables = pairs.as_json(graded, times), [*tables, pairs.table(graded, times)]
            if asked.settings.coverage:
                counted = command.pipeline.totals.overloads(), *aten_overloads()[1:]
                more["coverage"], tables = overloads.as_json(*counted), [*tables, overloads.summary(*counted)]
            for table in tables:
                print(f"\n{table}", file=sys.stderr if as_json else stdout, flush=True)
            output.conclude(result, **more)
    raise options.exit_with(result.status)
