"""`opparity record` and `opparity replay`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from opparity._cli import options
from opparity._cli.common import Common, with_common_flags
from opparity._cli.running import ExecutionOptions, Invocation, Output, run_folder, started
from opparity._core.errors import UsageError
from opparity._core.settings import Settings, settings_from
from opparity._core.vocabulary import Check, Status
from opparity._store.reading import HEADER

_SUBJECTS = "OP | GLOB | @FAMILY | FILE.py"
_NOT_STORED = frozenset({Check.RNG, Check.REPEAT})

Checks = Annotated[
    list[str] | None,
    Option("--check", metavar="C", help="forward, gradient, layout, mutation or errors. By default, all that apply."),
]
Dtypes = Annotated[list[str] | None, Option("--dtype", metavar="D", help="Only these dtypes, for operators.")]


def record(
    subjects: Annotated[list[str], Argument(metavar=f"({_SUBJECTS})...", help="What to record.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder, or one of goldens to add to.")],
    cases: Annotated[int | None, Option(metavar="N", help="Cases for each operator, by default 40.")] = None,
    dtypes: Dtypes = None,
    checks: Checks = None,
    seed: Annotated[int, Option(metavar="S", help="The same seed gives the same cases.")] = 0,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    imports: options.Imports = None,
    config: options.ConfigFile = None,
    no_config: options.NoConfig = False,
    as_json: options.Json = False,
) -> None:
    """Store cases with the results of PyTorch on this CPU, to replay elsewhere or after an upgrade."""
    settings = settings_from({"seed": seed}, checks=options.listed(checks), dtypes=options.listed(dtypes), cases=cases)
    # The rest of a settings file describes what is on trial, and a recording is of the reference.
    common = Common({}, tuple(imports or ()), config, no_config)
    asked = Invocation(tuple(subjects), None, _stored_checks(settings, checks), common.imports, common.timeout(timeout))
    with started(f" {out} is as it was.") as stdout:
        from opparity._cli import golden_runs

        summary = golden_runs.record(asked, out.expanduser(), jobs, sys.stderr if as_json else stdout)
        if as_json:
            options.print_json(summary, stdout)
    raise Exit(0 if summary["status"] is Status.PASS else 3)


@with_common_flags
def replay(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that `opparity record` made.")],
    subjects: Annotated[
        list[str] | None,
        Argument(metavar=f"[{_SUBJECTS}]...", help="Only these operators, and the files that were recorded."),
    ] = None,
    impl: options.Impl = None,
    checks: Checks = None,
    dtypes: Dtypes = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    out: options.RunOut = None,
    as_json: options.Json = False,
    *,
    common: Common,
) -> None:
    """Judge this machine, a device, a target or this PyTorch against recorded goldens."""
    settings = _stored_checks(common.settings(checks=options.listed(checks), dtypes=options.listed(dtypes)), checks)
    if impl is not None and not subjects:
        raise UsageError("--impl needs exactly one operator, the one that it implements.")
    if out is not None and out.expanduser().resolve().is_relative_to(folder.expanduser().resolve()):
        raise UsageError(f"--out {out} would mix a run with the goldens in {folder}. Name a folder outside it.")
    if out is not None and (out.expanduser() / HEADER).exists():
        raise UsageError(f"{out} already holds a run. Name another folder.")
    asked = Invocation(tuple(subjects or ()), impl, settings, common.imports, common.timeout(timeout))
    with run_folder(out) as store, started() as stdout:
        from opparity._cli import golden_runs

        output, how = Output(stdout, as_json), ExecutionOptions(jobs or common.file.values.get("jobs"), store=store)
        with output.terminal:
            result, damaged, missing = golden_runs.replay(asked, folder.expanduser(), how, output.terminal)
        output.conclude(result, damaged=[damage.path.name for damage in damaged], missing=missing)
    for damage in damaged:
        print(f"opparity: in {folder}, {damage}. Restore it, or record it again.", file=sys.stderr)
    raise Exit(2) if damaged and result.status is not Status.FAIL else options.exit_with(result.status)


def _stored_checks(settings: Settings, typed: list[str] | None) -> Settings:
    """A settings file may list the other checks for `check`'s sake."""
    if settings.checks is None or not settings.checks & _NOT_STORED:
        return settings
    if typed or settings.checks <= _NOT_STORED:
        raise UsageError(
            "Goldens hold no rng or repeat check, since those call the reference again; use `opparity check`. "
            "Random calls are stored with their generator's state, and judged by the other checks."
        )
    return replace(settings, checks=settings.checks - _NOT_STORED)
