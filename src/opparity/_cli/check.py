"""`opparity check`."""

import os
import tempfile
import time as clock
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from opparity._cli import options
from opparity._core.errors import UsageError
from opparity._core.settings import settings_from

if TYPE_CHECKING:
    from opparity._engine.sources import Source


def check(
    subjects: Annotated[
        list[str] | None,
        Argument(metavar="[OP | GLOB | @FAMILY | FILE.py]...", help="What to check. By default, the whole catalog."),
    ] = None,
    impl: Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own version of the operator.")] = None,
    checks: Annotated[
        list[str] | None,
        Option(
            "--check",
            metavar="C",
            help="forward, gradient, layout, mutation, errors, rng or repeat. By default, all that apply.",
        ),
    ] = None,
    dtypes: Annotated[list[str] | None, Option("--dtype", metavar="D", help="Generate only these dtypes.")] = None,
    cases: Annotated[int | None, Option(metavar="N", help="Cases for each operator.")] = None,
    huge: Annotated[bool, Option("--huge", help="Add a case past 2^31 elements. Needs 10 to 25 GB a worker.")] = False,
    time: Annotated[str | None, Option(metavar="60s", help="Search for this long, spread over the operators.")] = None,
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, help="Worker processes. By default, one for each core.")
    ] = None,
    timeout: Annotated[str, Option(metavar="SECONDS", help="The limit for one case.")] = "60",
    shrink: Annotated[bool, Option("--shrink/--no-shrink", help="Shrink failures and name their triggers.")] = True,
    imports: options.Imports = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where repros go. By default, a temporary folder.")] = None,
    as_json: options.Json = False,
    target: options.Target = "eager",
    target_options: options.TargetOptions = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    precision: options.Precision = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    fail_on: options.FailOn = "imprecise",
    engines: options.Engines = True,
) -> None:
    """Check operators on generated inputs, or subject files on their own inputs."""
    keywords: dict[str, Any] = {
        "target": target,
        "target_options": options.key_values(target_options),
        "device": device,
        "seed": seed,
    }
    keywords |= {"precision": precision, "rtol": rtol, "atol": atol, "fail_on": fail_on, "engines": engines}
    settings = settings_from(
        keywords, checks=options.listed(checks), dtypes=options.listed(dtypes), cases=cases, huge=huge, shrink=shrink
    )
    limit = None if time is None else options.seconds(time, "--time")
    per_case = options.seconds(timeout, "--timeout")
    _verify_folder(out)

    with options.own_stdout() as stdout:
        from opparity._engine import forkserver

        forkserver.start()

        from rich.console import Console

        from opparity._engine import plan, schedule
        from opparity._engine.bench import Bench
        from opparity._engine.campaign import Shared
        from opparity._engine.findings import ReproFolder
        from opparity._engine.isolation import WorkerLane
        from opparity._report import json
        from opparity._report.terminal import Terminal

        plan.dtypes_named(settings.dtypes or ())
        bench = Bench(settings, imports or (), per_case)
        sources = _sources(subjects or ["*"], impl)
        lanes = [WorkerLane(bench) for _ in range(jobs or _cores())]
        errors = Console(stderr=True)
        with Terminal(
            errors if as_json else Console(file=stdout), errors, limit is not None and cases is None
        ) as terminal:
            shared = Shared(bench, ReproFolder(out), terminal, None if limit is None else clock.monotonic() + limit)
            result = schedule.run(sources, shared, lanes, threaded=True)
        terminal.conclude(result)
        if as_json:
            options.print_json(json.of_result(result), stdout)
    raise options.exit_with(result.status)


def _sources(names: list[str], impl: str | None) -> list["Source"]:
    from opparity._catalog import lookup
    from opparity._engine.sources import Source

    sources: list[Source] = []
    for name in names:
        if name.lower().endswith(".py") or os.sep in name:
            sources.append(Source(file=_existing(name)))
        else:
            sources += [Source(entry.name) for entry in lookup.select(name)]
    sources = list(dict.fromkeys(sources))
    if impl is None:
        return sources
    file, _, symbol = impl.rpartition(":")
    if not (file and symbol):
        raise UsageError(f"--impl takes FILE.py:NAME, not {impl!r}.")
    if len(sources) != 1 or sources[0].op is None:
        raise UsageError("--impl needs exactly one operator, the one that it implements.")
    return [Source(sources[0].op, _existing(file), symbol)]


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"{name} is a folder. Name the files in it." if path.is_dir() else f"There is no file {name}.")
    return path.resolve()


def _verify_folder(folder: Path | None) -> None:
    """Before the run, so that its findings are not lost at the end."""
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out {folder} cannot be used as a folder: {error.strerror}.") from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
